// Integer tiles on AVX2, where vpmaddubsw adds two unsigned-by-signed byte products into an int16.
//
// Codes of 4 bits or fewer: a group's eight results fit an int16 (8 * 2 * 15 * 127 = 30,480), so
// a step costs a multiply and an add, and the sums are widened once a group.
// Codes of 8 bits: even one result can saturate, so the weight's sign moves to the activation
// (2 * 128 * 127 = 32,512), and every step is widened.
#pragma once

#include "avx2/vector.h"

namespace inferry::avx2 {

// 4 rows by 2 registers hold 8 integer sums. The other 8 registers take weights, their absolute
// values or mask, the input and a product. Float sums, touched once a group, stay in memory.
constexpr int kIntegerTileRows = 4;

// Unpacking adds a sixth to a full tile. From this many rows on, a panel is widened once instead.
constexpr Index kWidenFromRows = 24;

// Keeps a running sum in its register. GCC otherwise regroups the unrolled additions into a tree,
// and spills the products that wait for it.
INFERRY_INLINE __m256i in_order(__m256i sum) {
#if defined(__GNUC__)
  asm("" : "+x"(sum));
#endif
  return sum;
}

// Adds one group of 16 weight rows to `out`.
template <int Bits, int CodeBits, int Rows>
INFERRY_INLINE void add_half_group(const uint8_t* weight_codes, const Half* weight_scales,
                                   const QuantizedRows& input, float* out) {
  constexpr int kShared = 8 / Bits;
  constexpr bool kSigned = CodeBits == 8;
  const __m256i ones = _mm256_set1_epi16(1);

  __m256i sums[Rows][2];
  INFERRY_UNROLL for (int step = 0; step < kSteps; ++step) {
    __m256i weights[2], magnitudes[2];
    INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
      const uint8_t* bytes = weight_codes + step / kShared * kStepBytes + v * 32;
      __m256i w = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes));
      if (step % kShared) w = _mm256_srli_epi16(w, step % kShared * Bits);
      if (Bits < 8) w = _mm256_and_si256(w, _mm256_set1_epi8(static_cast<char>((1 << Bits) - 1)));
      weights[v] = kSigned ? _mm256_xor_si256(w, _mm256_set1_epi8(-128)) : w;
      magnitudes[v] = kSigned ? _mm256_abs_epi8(weights[v]) : w;
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m256i x =
          _mm256_set1_epi32(four_bytes(input.codes + r * input.code_stride + step * 4));
      INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
        __m256i sum;
        if constexpr (kSigned) {
          sum = _mm256_maddubs_epi16(magnitudes[v], _mm256_sign_epi8(x, weights[v]));
          sum = _mm256_madd_epi16(sum, ones);
          if (step) sum = _mm256_add_epi32(sum, sums[r][v]);
        } else {
          sum = _mm256_maddubs_epi16(weights[v], x);
          if (step) sum = _mm256_add_epi16(sum, sums[r][v]);
        }
        sums[r][v] = in_order(sum);
      }
    }
  }
  INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
    const __m256 scale = load_halves(weight_scales + v * 8);
    const __m256 unbias = _mm256_mul_ps(scale, _mm256_set1_ps(-kFloatBias));
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      __m256 scaled;
      if constexpr (kSigned) {
        scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(sums[r][v]), scale);
      } else {
        const __m256i start = _mm256_set1_epi32(input.starts[r * input.group_stride]);
        const __m256i biased = _mm256_add_epi32(_mm256_madd_epi16(sums[r][v], ones), start);
        scaled = _mm256_fmadd_ps(_mm256_castsi256_ps(biased), scale, unbias);
      }
      float* total = out + r * kPanel + v * 8;
      const __m256 input_scale = _mm256_set1_ps(input.scales[r * input.group_stride]);
      _mm256_storeu_ps(total, _mm256_fmadd_ps(scaled, input_scale, _mm256_loadu_ps(total)));
    }
  }
}

// Bits is the width in memory; the codes were CodeBits wide before any widening.
template <int Bits, int CodeBits, int Rows>
INFERRY_NOINLINE void integer_tile(IntegerTile tile, float* out) {
  QuantizedRows input = *tile.input;
  input.codes += tile.row * input.code_stride;
  input.scales += tile.row * input.group_stride;
  input.starts += tile.row * input.group_stride;
  for (Index i = 0; i < Rows * kPanel; i += kLanes) store(out + i, splat(0));

  for (Index group = 0; group < tile.groups; ++group) {
    tile.ahead.advance();
    prefetch(reinterpret_cast<uintptr_t>(tile.scales) + tile.groups * kLine);
    add_half_group<Bits, CodeBits, Rows>(tile.codes, tile.scales, input, out);
    add_half_group<Bits, CodeBits, Rows>(tile.codes + 64, tile.scales + kLanes, input,
                                         out + kLanes);
    tile.codes += Bits * kStepBytes;
    tile.scales += kPanel;
    input.codes += kGroup;
    ++input.scales;
    ++input.starts;
  }
}

}  // namespace inferry::avx2
