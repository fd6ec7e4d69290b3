// The kernel table of the instruction set that includes this file.
#pragma once

#include "generic/attention.h"
#include "generic/peaks.h"
#include "generic/product.h"
#include "generic/recurrent.h"
#include "generic/rows.h"
#include "generic/weights.h"

namespace inferry::INFERRY_ISA {

const Kernels kKernels = {
    INFERRY_ISA_NAME, kIntegerTileRows, kWordTileRows,    rms_norm,
    layer_norm,       quantize_row,     multiply_panel,   read_row,
    activate_row,     add_scaled_row,   hadamard_row,     convolve_row,
    delta_rule,       rotate,           store_token,      quantize_queries,
    attend_span,      merge_span,       quantize_weights, quantize_words<kLargestWeightWord>,
    read_memory,      spin_bytes,       spin_floats,
};

}  // namespace inferry::INFERRY_ISA
