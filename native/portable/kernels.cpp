#define INFERRY_ISA portable
#define INFERRY_ISA_NAME "portable"

#include "portable/integer_tile.h"
#include "portable/vector.h"
// The generic kernels build on the two headers above.
#include "generic/table.h"
