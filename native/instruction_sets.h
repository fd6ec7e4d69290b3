#pragma once

#include <vector>

#include "kernels.h"

namespace inferry {

// The kernel tables that this processor and operating system can run, fastest first.
std::vector<const Kernels*> usable_kernels();

}  // namespace inferry
