#define INFERRY_ISA avx2
#define INFERRY_ISA_NAME "avx2"

#include "avx2/block_tile.h"
// The generic kernels build on the header above.
#include "generic/table.h"
