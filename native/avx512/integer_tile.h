// Integer tiles on VNNI, where vpdpbusd adds four unsigned-by-signed byte products to each lane.
#pragma once

#include "avx512/vector.h"

namespace inferry::avx512 {

// 6 rows by 2 vectors hold 12 integer and 12 float sums. Twelve chains hide vpdpbusd's latency on
// two ports, and a group costs 8 dot products and 2 FMAs for each sum.
constexpr int kIntegerTileRows = 6;
constexpr int kWordTileRows = 8;

// Unpacking adds a fifth to a full tile. From this many rows on, a panel is widened once instead.
constexpr Index kWidenFromRows = 24;

// Nothing saturates here, so all widened codes share a tile.
constexpr int arithmetic_of(int) { return 8; }

template <int Bits>
INFERRY_INLINE __m512i unpack(const uint8_t* group, int step) {
  const auto part = [&](Plane plane) {
    __m512i w = _mm512_loadu_si512(group + plane.offset);
    if (plane.shift > 0) w = _mm512_srli_epi16(w, plane.shift);
    if (plane.shift < 0) w = _mm512_slli_epi16(w, -plane.shift);
    return Bits == 8 ? w : _mm512_and_si512(w, _mm512_set1_epi8(static_cast<char>(plane.mask)));
  };
  const __m512i low = part(low_plane(Bits, step));
  return Bits == low_bits(Bits) ? low : _mm512_or_si512(low, part(high_plane(Bits, step)));
}

// Bits is the width in memory. A run has Steps steps in each of its groups.
template <int Bits, int CodeBits, int Steps, int Rows>
INFERRY_NOINLINE void integer_tile(IntegerTile tile, float* out) {
  QuantizedRows& input = tile.input;
  Floats totals[Rows][2];
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = totals[r][1] = splat(0);

  for (Index done = 0; done < tile.groups; done += tile.groups_a_run) {
    tile.ahead.advance();
    INFERRY_UNROLL for (int first = 0; first < kSteps; first += Steps) {
      __m512i sums[Rows][2];
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][0] = sums[r][1] = _mm512_set1_epi32(input.starts[r * input.run_stride]);
      }
      for (Index g = 0; g < tile.groups_a_run; ++g) {
        const uint8_t* group = tile.codes + g * Bits * kStepBytes;
        INFERRY_UNROLL for (int step = first; step < first + Steps; ++step) {
          const __m512i low = unpack<Bits>(group, step), high = unpack<Bits>(group + 64, step);
          INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
            const __m512i x = _mm512_set1_epi32(
                four_bytes(input.codes + r * input.code_stride + g * kGroup + step * 4));
            sums[r][0] = _mm512_dpbusd_epi32(sums[r][0], low, x);
            sums[r][1] = _mm512_dpbusd_epi32(sums[r][1], high, x);
          }
        }
      }
      INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
        const Floats scale = load(tile.scales + v * kLanes);
        const Floats unbias = scale * splat(-kFloatBias);
        INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats scaled = multiply_add({_mm512_castsi512_ps(sums[r][v])}, scale, unbias);
          totals[r][v] =
              multiply_add(scaled, splat(input.scales[r * input.run_stride]), totals[r][v]);
        }
      }
      tile.scales += kPanel;
      ++input.scales;
      ++input.starts;
    }
    tile.codes += tile.groups_a_run * Bits * kStepBytes;
    input.codes += tile.groups_a_run * kGroup;
  }
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
    store(out + r * kPanel, totals[r][0]);
    store(out + r * kPanel + kLanes, totals[r][1]);
  }
}

template <int Rows>
INFERRY_NOINLINE void word_tile(const WordTile tile, float* out) {
  __m512i sums[Rows][2];
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = _mm512_setzero_si512();
  for (Index k = 0; k < tile.pairs; ++k) {
    if (tile.ahead) Lookahead{tile.ahead + k * 2 * kLine, 2}.advance();
    const int16_t* weights = tile.weights + k * 2 * kPanel;
    const __m512i low = _mm512_loadu_si512(weights), high = _mm512_loadu_si512(weights + kPanel);
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m512i x = _mm512_set1_epi32(four_bytes(tile.input + r * tile.input_stride + k * 4));
      sums[r][0] = _mm512_dpwssd_epi32(sums[r][0], low, x);
      sums[r][1] = _mm512_dpwssd_epi32(sums[r][1], high, x);
    }
  }
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
    store(out + r * kPanel, {_mm512_cvtepi32_ps(sums[r][0])});
    store(out + r * kPanel + kLanes, {_mm512_cvtepi32_ps(sums[r][1])});
  }
}

}  // namespace inferry::avx512
