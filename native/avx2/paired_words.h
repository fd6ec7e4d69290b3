// Products of words by Winograd's identity, which avx512/paired_words.h explains.
//
// Zen 1 and Zen 2 multiply integers on one vector pipe and add them on three. Pairing trades one of
// every two multiplications for an addition, so all three pipes work, which on Zen 1 is 1.25 times
// as fast. Other processors have two multipliers, and nothing to gain.
#pragma once

#include "avx2/integer_tile.h"

#define INFERRY_PAIRED_WORDS

namespace inferry::avx2 {

inline bool has_one_multiplier() {
#if defined(__GNUC__) && defined(__linux__)
  return __builtin_cpu_is("amdfam17h");
#else
  return false;
#endif
}

// A quantized row's sum of x y.
inline int32_t own_products(const int16_t* words, Index pieces) {
  __m256i sums = _mm256_setzero_si256();
  for (Index piece = 0; piece < pieces; ++piece, words += kWordTileRows * kLanes) {
    const __m256i x = load_bytes(words);
    sums = add_products(sums, x, _mm256_srli_epi64(x, 32));
  }
  __m128i four = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
  four = _mm_hadd_epi32(four, four);
  return _mm_cvtsi128_si32(_mm_hadd_epi32(four, four));
}

class PairedPanel {
 public:
  // The panel's own products cost as much as a row, which a full tile repays.
  PairedPanel(const int16_t* weights, Index columns, Index rows)
      : pays(rows >= kWordTileRows && has_one_multiplier()) {
    Ints sums[2] = {};
    for (Index k = 0; pays && k < columns / 4; ++k, weights += 4 * kPanel) {
      INFERRY_UNROLL for (int half = 0; half < 2; ++half) {
        const int16_t* a = weights + half * kPanel;
        sums[half] = dot_words(sums[half], load_ints(a), load_ints(a + 2 * kPanel));
      }
    }
    for (int half = 0; half < 2; ++half) products_[half] = sums[half];
  }

  const bool pays;

  template <int Rows>
  INFERRY_INLINE void multiply(WordTile tile, const int32_t* products, float* out) const {
    constexpr int kFirst = Rows < kRowsAtOnce ? Rows : kRowsAtOnce;
    multiply_rows<kFirst>(tile, products, out);
    if constexpr (Rows > kFirst) {
      tile.input += kFirst * kGroup;
      tile.ahead = 0;
      multiply<Rows - kFirst>(tile, products + kFirst, out + kFirst * kPanel);
    }
  }

 private:
  // The weights stay in memory, so that a row's input is broadcast once for the whole panel.
  static constexpr int kRowsAtOnce = 2;

  template <int Rows>
  INFERRY_NOINLINE void multiply_rows(const WordTile tile, const int32_t* products,
                                      float* out) const {
    Ints sums[Rows][2];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = splat_int(0);
    const int16_t* weights = tile.weights;
    for (size_t k = 0, pairs = tile.pieces * kSteps; k < pairs; k += 2, weights += 4 * kPanel) {
      if (tile.ahead) Lookahead{tile.ahead + k * 2 * kLine, 4}.advance();
      const int8_t* input = tile.input + place_of(k, 0, kWordTileRows);
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m256i x = _mm256_set1_epi32(four_bytes(input + r * kGroup));
        const __m256i y = _mm256_set1_epi32(four_bytes(input + r * kGroup + 4));
        INFERRY_UNROLL for (int half = 0; half < 2; ++half) {
          Ints& sum = sums[r][half];
          sum.low = add_paired(sum.low, weights + half * kPanel, x, y);
          sum.high = add_paired(sum.high, weights + half * kPanel + kLanes, x, y);
        }
        keep_in_memory();
      }
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int half = 0; half < 2; ++half) {
        const Ints sum = subtract(subtract(sums[r][half], products_[half]), splat_int(products[r]));
        store(out + r * kPanel + half * kLanes, to_floats(sum));
      }
    }
  }

  static INFERRY_INLINE __m256i add_paired(__m256i sum, const int16_t* a, __m256i x, __m256i y) {
    const __m256i first = _mm256_add_epi16(load_bytes(a), y);
    const __m256i second = _mm256_add_epi16(load_bytes(a + 2 * kPanel), x);
    return in_order(_mm256_add_epi32(sum, _mm256_madd_epi16(first, second)));
  }

  static INFERRY_INLINE Ints subtract(Ints a, Ints b) {
    return {_mm256_sub_epi32(a.low, b.low), _mm256_sub_epi32(a.high, b.high)};
  }

  Ints products_[2];
};

}  // namespace inferry::avx2
