// Integer tiles on AVX-512 VNNI.
#pragma once

#include "avx512/vector.h"

namespace inferry::avx512 {

// 6 rows by 2 vectors hold 12 integer and 12 float sums. Twelve chains hide vpdpbusd's latency on
// two ports, and a group costs 8 dot products and 2 FMAs for each sum. Twice the rows, with the
// float sums in memory, are a sixth slower.
constexpr int kDotSums = 24;
constexpr int kIntegerTileRows = 6;
constexpr int kWordTileRows = 12;
constexpr int kPairTileRows = 8;  // Each row takes a general register too.
constexpr bool kSignedWeights = false;

inline bool is_amd() {
#if defined(__GNUC__) && defined(__linux__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Unpacking takes a fifth of a full tile from the ports of Intel's dot products, so for many rows a
// panel is widened once instead. AMD has other ports for it, and is faster without.
inline bool widens(Index rows) { return !is_amd() && rows >= 24; }

struct Ints {
  __m512i v;
};

INFERRY_INLINE Ints splat_int(int32_t x) { return {_mm512_set1_epi32(x)}; }
INFERRY_INLINE Ints load_ints(const void* p) { return {_mm512_loadu_si512(p)}; }
// Two words for each lane.
INFERRY_INLINE Ints load_pairs(const int16_t* p) { return load_ints(p); }
INFERRY_INLINE Ints load_pairs(const int8_t* p) {
  return {_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))};
}
INFERRY_INLINE void store_ints(void* p, Ints a) { _mm512_storeu_si512(p, a.v); }
// Each byte picks one of the table's sixteen.
INFERRY_INLINE Ints look_up(const uint8_t* table, Ints a) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), a.v)};
}
INFERRY_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.v, b.v)}; }
INFERRY_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.v, b.v)}; }
// To the right, or if negative to the left. Bits may cross into the next byte.
INFERRY_INLINE Ints shift_bytes(Ints a, int by) {
  return {by > 0 ? _mm512_srli_epi16(a.v, by) : by < 0 ? _mm512_slli_epi16(a.v, -by) : a.v};
}
// Given the intrinsics, GCC copies and spills the sums at every step.
#ifdef __GNUC__
#define INFERRY_DOT(name, sum, a, b) \
  asm volatile("vp" #name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define INFERRY_DOT(name, sum, a, b) sum = _mm512_##name##_epi32(sum, a, b)
#endif
INFERRY_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  INFERRY_DOT(dpbusd, sum.v, weights.v, x.v);
  return sum;
}
INFERRY_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  INFERRY_DOT(dpwssd, sum.v, weights.v, x.v);
  return sum;
}
INFERRY_INLINE Floats as_floats(Ints a) { return {_mm512_castsi512_ps(a.v)}; }
INFERRY_INLINE Floats to_floats(Ints a) { return {_mm512_cvtepi32_ps(a.v)}; }

}  // namespace inferry::avx512

#include "generic/dot_tile.h"
