// A panel's scales and offsets as floats, whatever their format.
#pragma once

#include "generic/math.h"

namespace inferry::INFERRY_ISA {

// A tile multiplies a scale by kFloatBias, which is exact only for 22 bits or fewer.
INFERRY_INLINE Floats within_22_bits(Floats x) {
  const Floats spread = x * splat(5);
  return spread - (spread - x);
}

template <class Scale, bool ForTiles>
void expand_as(const Matrix& matrix, Index panel, Index first, Index end, float* scales,
               float* offsets) {
  const Format& format = matrix.format;
  const Index runs = format.block / matrix.run, blocks = matrix.columns / format.block;
  const Index sub_bytes = format.offsets && !format.nibbles ? 2 * kPanel : kPanel;
  for (Index block = first; block < end;
       ++block, scales += runs * kPanel, offsets += runs * kPanel) {
    const uint8_t* bytes = matrix.scales + (panel * blocks + block) * matrix.block_bytes;
    if (ForTiles) {  // The next panel's.
      Lookahead{reinterpret_cast<uintptr_t>(bytes) + blocks * matrix.block_bytes,
                divide_up(matrix.block_bytes, kLine)}
          .advance();
    }
    const auto* stored = reinterpret_cast<const Scale*>(bytes);
    const auto* multipliers =
        reinterpret_cast<const int8_t*>(stored + (1 + format.offsets) * kPanel);
    INFERRY_UNROLL for (Index lane = 0; lane < kPanel; lane += kLanes) {
      Floats scale = load(stored + lane);
      if (ForTiles && sizeof(Scale) == 4) scale = within_22_bits(scale);
      if (format.bits == 1 && !format.zero_point) scale = scale * splat(0.5f);
      Floats offset = format.offsets ? load(stored + kPanel + lane) : splat(0);
      if (ForTiles && format.bits == 8 && !format.zero_point) offset = offset + scale * splat(128);
      for (Index run = 0; run < runs; ++run) {
        const Index at = run * kPanel + lane;
        if (!format.sub_block) {
          store(scales + at, scale);
          if (format.offsets) store(offsets + at, offset);
          continue;
        }
        const int8_t* own = multipliers + run * sub_bytes + lane;
        Floats times = load(own);
        if (format.nibbles) {
          const Floats high = rounded((times + splat(120.5f)) * splat(1.0f / 16));
          times = times + splat(128) - high * splat(16);
          store(offsets + at, offset * high);
        } else if (format.offsets) {
          store(offsets + at, offset * load(own + kPanel));
        }
        store(scales + at,
              ForTiles && sizeof(Scale) == 4 ? within_22_bits(scale * times) : scale * times);
      }
    }
  }
}

// Writes [run][32] for the blocks [first, end). `offsets` is touched only if the format has them.
template <bool ForTiles>
void expand(const Matrix& matrix, Index panel, Index first, Index end, float* scales,
            float* offsets) {
  switch (matrix.format.number) {
    case Number::kFloat16:
      return expand_as<Half, ForTiles>(matrix, panel, first, end, scales, offsets);
    case Number::kBfloat16:
      return expand_as<Bfloat16, ForTiles>(matrix, panel, first, end, scales, offsets);
    default:
      return expand_as<float, ForTiles>(matrix, panel, first, end, scales, offsets);
  }
}

}  // namespace inferry::INFERRY_ISA
