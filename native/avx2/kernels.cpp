#define INFERRY_ISA avx2
#define INFERRY_ISA_NAME "avx2"

#include "avx2/integer_tile.h"
#include "avx2/vector.h"
// The generic kernels build on the two headers above.
#include "generic/table.h"
