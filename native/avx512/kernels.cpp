#define INFERRY_ISA avx512
#define INFERRY_ISA_NAME "avx512"

#include "avx512/integer_tile.h"
// The generic kernels build on the header above.
#include "generic/table.h"
