// Products of words with half the multiplications, by Winograd's identity for inner products:
//
//   a x + b y = (a + y)(b + x) - a b - x y
//
// The last two terms depend on one side only, so they are summed once for a panel and once for a
// row. All of it is exact modulo 2^32, so the result has the plain tile's bits, and a + y
// always fits a word. AMD multiplies on two of its four vector pipes and adds on all, so pairing
// three rows of every four fills them, and is 1.38 times as fast. Intel has no pipes to spare.
#pragma once

#include "avx512/integer_tile.h"

#define INFERRY_PAIRED_WORDS

namespace inferry::avx512 {

// A quantized row's sum of x y.
inline int32_t own_products(const int16_t* words, Index pieces) {
  __m512i sums = _mm512_setzero_si512();
  for (Index piece = 0; piece < pieces; piece += 2, words += 2 * kWordTileRows * kLanes) {
    const auto* first = reinterpret_cast<const __m256i*>(words);
    const __m512i x = _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(first)),
                                         _mm256_loadu_si256(first + kWordTileRows), 1);
    sums = _mm512_dpwssd_epi32(sums, x, _mm512_srli_epi64(x, 32));
  }
  alignas(kLine) uint32_t lanes[kLanes];
  _mm512_store_si512(lanes, sums);
  uint32_t total = 0;
  for (const uint32_t lane : lanes) total += lane;
  return int32_t(total);
}

class PairedPanel {
 public:
  // The panel's own products cost as much as a row, which a full tile repays.
  PairedPanel(const int16_t* weights, Index columns, Index rows)
      : pays(rows >= kWordTileRows && is_amd()) {
    Ints sums[4] = {};
    for (Index k = 0; pays && k < columns / 8; ++k, weights += 8 * kPanel) {
      INFERRY_UNROLL for (int i = 0; i < 4; ++i) {
        const int16_t* a = weights + (i / 2 * 4 + i % 2) * kPanel;
        sums[i] = dot_words(sums[i], load_ints(a), load_ints(a + 2 * kPanel));
      }
    }
    for (int v = 0; v < 2; ++v) products_[v] = {_mm512_add_epi32(sums[v].v, sums[2 + v].v)};
  }

  const bool pays;

  template <int Rows>
  INFERRY_NOINLINE void multiply(const WordTile tile, const int32_t* products, float* out) const {
    Ints sums[Rows][2];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = splat_int(0);
    for (Index piece = 0; piece < tile.pieces; ++piece) {
      const int8_t* input = tile.input + piece * kWordTileRows * kGroup;
      for (Index k = piece * kSteps; k < (piece + 1) * kSteps; k += 2, input += 8) {
        if (tile.ahead) Lookahead{tile.ahead + k * 2 * kLine, 4}.advance();
        Ints a[2], b[2];
        INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
          a[v] = load_ints(tile.weights + 2 * (k * kPanel + v * kLanes));
          b[v] = load_ints(tile.weights + 2 * ((k + 1) * kPanel + v * kLanes));
        }
        INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints x = splat_int(four_bytes(input + r * kGroup));
          const Ints y = splat_int(four_bytes(input + r * kGroup + 4));
          INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
            sums[r][v] = is_paired(r)
                             ? dot_words(sums[r][v], add_words(a[v], y), add_words(b[v], x))
                             : dot_words(dot_words(sums[r][v], a[v], x), b[v], y);
          }
        }
      }
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
        const __m512i extra = _mm512_add_epi32(products_[v].v, _mm512_set1_epi32(products[r]));
        if (is_paired(r)) sums[r][v].v = _mm512_sub_epi32(sums[r][v].v, extra);
        store(out + r * kPanel + v * kLanes, to_floats(sums[r][v]));
      }
    }
  }

 private:
  static constexpr bool is_paired(Index row) { return row % 4 != 0; }
  static INFERRY_INLINE Ints add_words(Ints a, Ints b) { return {_mm512_add_epi16(a.v, b.v)}; }

  Ints products_[2];
};

}  // namespace inferry::avx512
