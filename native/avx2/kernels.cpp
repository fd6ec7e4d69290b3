#define INFERRY_ISA avx2
#define INFERRY_ISA_NAME "avx2"

#include "avx2/block_tile.h"
#include "avx2/paired_words.h"
// The generic kernels build on the headers above.
#include "generic/table.h"
