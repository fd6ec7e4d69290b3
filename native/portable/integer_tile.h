// Integer tiles in plain C++.
#pragma once

#include "portable/vector.h"

namespace inferry::portable {

constexpr int kIntegerTileRows = 8;
constexpr Index kWidenFromRows = 24;

// Bits is the width in memory; the codes were CodeBits wide before any widening.
//
// Each group is first turned into rows of int16, since compilers know a dot product of those.
template <int Bits, int CodeBits, int Rows>
INFERRY_NOINLINE void integer_tile(IntegerTile tile, float* out) {
  constexpr int kShared = 8 / Bits;
  const QuantizedRows input = *tile.input;
  for (Index i = 0; i < Rows * kPanel; ++i) out[i] = 0;

  for (Index group = 0; group < tile.groups; ++group) {
    tile.ahead.advance();
    uint32_t quads[kPanel][kSteps];
    for (int step = 0; step < kSteps; ++step) {
      const uint8_t* bytes = tile.codes + (group * Bits + step / kShared) * kStepBytes;
      for (int i = 0; i < kPanel; ++i) {
        uint32_t quad;
        memcpy(&quad, bytes + i * 4, 4);
        quads[i][step] = quad >> (step % kShared * Bits) & 0x01010101u * ((1 << Bits) - 1);
      }
    }
    int16_t weights[kPanel * kGroup];
    for (int i = 0; i < kPanel * kGroup; ++i) weights[i] = reinterpret_cast<uint8_t*>(quads)[i];
    float scales[kPanel];
    for (int i = 0; i < kPanel; ++i) scales[i] = from_half(tile.scales[group * kPanel + i]);

    for (int r = 0; r < Rows; ++r) {
      const int8_t* codes = input.codes + (tile.row + r) * input.code_stride + group * kGroup;
      const Index at = (tile.row + r) * input.group_stride + group;
      int16_t x[kGroup];
      for (int k = 0; k < kGroup; ++k) x[k] = codes[k];
      int32_t sums[kPanel];
      for (int i = 0; i < kPanel; ++i) {
        int32_t sum = input.starts[at] - kFloatBiasBits;
        for (int k = 0; k < kGroup; ++k) sum += weights[i * kGroup + k] * x[k];
        sums[i] = sum;
      }
      const float input_scale = input.scales[at];
      for (int i = 0; i < kPanel; ++i) {
        out[r * kPanel + i] += static_cast<float>(sums[i]) * scales[i] * input_scale;
      }
    }
  }
}

}  // namespace inferry::portable
