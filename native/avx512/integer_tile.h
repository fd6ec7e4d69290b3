// Integer tiles on VNNI, where vpdpbusd adds four unsigned-by-signed byte products to each lane.
#pragma once

#include "avx512/vector.h"

namespace inferry::avx512 {

// 6 rows by 2 vectors hold 12 integer and 12 float sums. Twelve chains hide vpdpbusd's latency on
// two ports, and a group costs 8 dot products and 2 FMAs for each sum.
constexpr int kIntegerTileRows = 6;

// Unpacking adds a fifth to a full tile. From this many rows on, a panel is widened once instead.
constexpr Index kWidenFromRows = 24;

// Bits is the width in memory; the codes were CodeBits wide before any widening.
template <int Bits, int CodeBits, int Rows>
INFERRY_NOINLINE void integer_tile(IntegerTile tile, float* out) {
  constexpr int kShared = 8 / Bits;
  const QuantizedRows input = *tile.input;
  const int8_t* codes = input.codes + tile.row * input.code_stride;
  const float* scales = input.scales + tile.row * input.group_stride;
  const int32_t* starts = input.starts + tile.row * input.group_stride;
  const __m512i mask = _mm512_set1_epi8(static_cast<char>((1 << Bits) - 1));

  Floats totals[Rows][2];
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = totals[r][1] = splat(0);

  for (Index group = 0; group < tile.groups; ++group) {
    tile.ahead.advance();
    prefetch(reinterpret_cast<uintptr_t>(tile.scales) + tile.groups * kLine);

    __m512i sums[Rows][2];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r][0] = sums[r][1] = _mm512_set1_epi32(starts[r * input.group_stride]);
    }
    INFERRY_UNROLL for (int step = 0; step < kSteps; ++step) {
      __m512i weights[2];
      INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
        weights[v] = _mm512_loadu_si512(tile.codes + step / kShared * kStepBytes + v * 64);
        if (step % kShared) weights[v] = _mm512_srli_epi16(weights[v], step % kShared * Bits);
        if (Bits < 8) weights[v] = _mm512_and_si512(weights[v], mask);
      }
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m512i x = _mm512_set1_epi32(four_bytes(codes + r * input.code_stride + step * 4));
        sums[r][0] = _mm512_dpbusd_epi32(sums[r][0], weights[0], x);
        sums[r][1] = _mm512_dpbusd_epi32(sums[r][1], weights[1], x);
      }
    }
    INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
      const Floats scale = load(tile.scales + v * kLanes);
      const Floats unbias = scale * splat(-kFloatBias);  // Exact: a float16 has only 11 bits.
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats scaled = multiply_add({_mm512_castsi512_ps(sums[r][v])}, scale, unbias);
        totals[r][v] = multiply_add(scaled, splat(scales[r * input.group_stride]), totals[r][v]);
      }
    }
    tile.codes += kSteps / kShared * kStepBytes;
    tile.scales += kPanel;
    codes += kGroup;
    ++scales;
    ++starts;
  }
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
    store(out + r * kPanel, totals[r][0]);
    store(out + r * kPanel + kLanes, totals[r][1]);
  }
}

}  // namespace inferry::avx512
