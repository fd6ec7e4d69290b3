// Integer tiles on AVX VNNI: the dot products of AVX-512 in the 16 registers of AVX2.
#pragma once

#include "avx2/ints.h"

namespace inferry::avxvnni {

// 6 rows by 2 registers are 12 chains, which cover a latency of 5 on two ports. That leaves two
// registers for weights, one for the input and one for a mask.
constexpr int kDotSums = 6;
constexpr int kIntegerTileRows = 6;
constexpr int kWordTileRows = 6, kPairTileRows = 6;
constexpr bool kSignedWeights = false;

// Unpacking adds a quarter to a full tile. From this many rows on, a panel is widened once instead.
constexpr bool widens(Index rows) { return rows >= 24; }

INFERRY_INLINE void store_ints(void* p, Ints a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), a.low);
  _mm256_storeu_si256(static_cast<__m256i*>(p) + 1, a.high);
}
INFERRY_INLINE Ints look_up(const uint8_t* table, Ints a) {
  return {look_up(table, a.low), look_up(table, a.high)};
}
INFERRY_INLINE Ints operator&(Ints a, Ints b) {
  return {_mm256_and_si256(a.low, b.low), _mm256_and_si256(a.high, b.high)};
}
INFERRY_INLINE Ints operator^(Ints a, Ints b) {
  return {_mm256_xor_si256(a.low, b.low), _mm256_xor_si256(a.high, b.high)};
}
INFERRY_INLINE Ints shift_bytes(Ints a, int by) {
  if (by > 0) return {_mm256_srli_epi16(a.low, by), _mm256_srli_epi16(a.high, by)};
  return by < 0 ? Ints{_mm256_slli_epi16(a.low, -by), _mm256_slli_epi16(a.high, -by)} : a;
}

// Given the intrinsics, GCC copies and spills the sums at every step. A processor with only
// AVX-512's encoding of these instructions can test this file too.
#if !defined(__GNUC__)
#define INFERRY_DOT(name, sum, a, b) sum = _mm256_##name##_avx_epi32(sum, a, b)
#elif defined(__AVX512VNNI__)
#define INFERRY_DOT(name, sum, a, b) \
  asm volatile("vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
#define INFERRY_DOT(name, sum, a, b) \
  asm volatile("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif
INFERRY_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  INFERRY_DOT(dpbusd, sum.low, weights.low, x.low);
  INFERRY_DOT(dpbusd, sum.high, weights.high, x.high);
  return sum;
}
INFERRY_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  INFERRY_DOT(dpwssd, sum.low, weights.low, x.low);
  INFERRY_DOT(dpwssd, sum.high, weights.high, x.high);
  return sum;
}
INFERRY_INLINE Floats as_floats(Ints a) {
  return {_mm256_castsi256_ps(a.low), _mm256_castsi256_ps(a.high)};
}

}  // namespace inferry::avxvnni

#include "generic/dot_tile.h"
