#define INFERRY_ISA avxvnni
#define INFERRY_ISA_NAME "avxvnni"

#include "avxvnni/integer_tile.h"
// The generic kernels build on the header above.
#include "generic/table.h"
