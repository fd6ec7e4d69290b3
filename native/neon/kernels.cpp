#define INFERRY_ISA neon
#define INFERRY_ISA_NAME "neon"

#include "neon/integer_tile.h"
// The generic kernels build on the header above.
#include "generic/table.h"
