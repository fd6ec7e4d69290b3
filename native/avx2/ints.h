// Sixteen 32-bit integers in two AVX2 registers.
#pragma once

#include "avx2/vector.h"

namespace inferry::INFERRY_ISA {

struct Ints {
  __m256i low, high;
};

INFERRY_INLINE Ints splat_int(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
INFERRY_INLINE Ints load_ints(const void* p) {
  const auto* halves = static_cast<const __m256i*>(p);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}
// Two words for each lane.
INFERRY_INLINE Ints load_pairs(const int16_t* p) { return load_ints(p); }
INFERRY_INLINE Ints load_pairs(const int8_t* p) {
  const auto* halves = reinterpret_cast<const __m128i*>(p);
  return {_mm256_cvtepi8_epi16(_mm_loadu_si128(halves)),
          _mm256_cvtepi8_epi16(_mm_loadu_si128(halves + 1))};
}
INFERRY_INLINE Floats to_floats(Ints a) {
  return {_mm256_cvtepi32_ps(a.low), _mm256_cvtepi32_ps(a.high)};
}

}  // namespace inferry::INFERRY_ISA
