// Integer tiles on AVX-512 VNNI.
#pragma once

#include "avx512/vector.h"

namespace inferry::avx512 {

// 12 rows by 2 vectors of sums leave 8 registers for weights, their mask and the input. A group
// costs 8 dot products and 2 FMAs for each sum.
constexpr int kDotSums = 24;
constexpr int kIntegerTileRows = 12;
constexpr int kWordTileRows = 12;
constexpr bool kSignedWeights = false;

// From this many rows on, a panel is widened once, and not unpacked by each tile.
constexpr Index kWidenFromRows = 48;

struct Ints {
  __m512i v;
};

INFERRY_INLINE Ints splat_int(int32_t x) { return {_mm512_set1_epi32(x)}; }
INFERRY_INLINE Ints load_ints(const void* p) { return {_mm512_loadu_si512(p)}; }
INFERRY_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.v, b.v)}; }
INFERRY_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.v, b.v)}; }
// To the right, or if negative to the left. Bits may cross into the next byte.
INFERRY_INLINE Ints shift_bytes(Ints a, int by) {
  return {by > 0 ? _mm512_srli_epi16(a.v, by) : by < 0 ? _mm512_slli_epi16(a.v, -by) : a.v};
}
INFERRY_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  return {_mm512_dpbusd_epi32(sum.v, weights.v, x.v)};
}
INFERRY_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  return {_mm512_dpwssd_epi32(sum.v, weights.v, x.v)};
}
INFERRY_INLINE Floats as_floats(Ints a) { return {_mm512_castsi512_ps(a.v)}; }
INFERRY_INLINE Floats to_floats(Ints a) { return {_mm512_cvtepi32_ps(a.v)}; }

}  // namespace inferry::avx512

#include "generic/dot_tile.h"
