#define INFERRY_ISA avx512
#define INFERRY_ISA_NAME "avx512"

#include "avx512/paired_words.h"
// The generic kernels build on the header above.
#include "generic/table.h"
