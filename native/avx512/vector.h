// Sixteen floats in one AVX-512 register.
#pragma once

#include <immintrin.h>

#include "generic/common.h"

namespace inferry::avx512 {

// 12 rows by 2 vectors take 24 of the 32 registers, and 14 loads feed 24 FMAs.
constexpr int kFloatTileRows = 12;
constexpr int kFloatTileVectors = 2;

struct Floats {
  __m512 v;
};

INFERRY_INLINE Floats splat(float x) { return {_mm512_set1_ps(x)}; }
INFERRY_INLINE Floats load(const float* p) { return {_mm512_loadu_ps(p)}; }
INFERRY_INLINE Floats load(const Half* p) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))};
}
INFERRY_INLINE Floats load(const Bfloat16* p) {
  const __m512i words =
      _mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
  return {_mm512_castsi512_ps(_mm512_slli_epi32(words, 16))};
}
INFERRY_INLINE Floats load(const int8_t* p) {
  return {_mm512_cvtepi32_ps(
      _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))))};
}
INFERRY_INLINE void store(float* p, Floats a) { _mm512_storeu_ps(p, a.v); }
INFERRY_INLINE void store(Half* p, Floats a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}
// The lanes must hold whole numbers that fit.
INFERRY_INLINE void store(int16_t* p, Floats a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a.v)));
}
INFERRY_INLINE void store(int8_t* p, Floats a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a.v)));
}

INFERRY_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
INFERRY_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.v, b.v)}; }
INFERRY_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
INFERRY_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
INFERRY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {_mm512_fmadd_ps(a.v, b.v, c.v)};
}
// Both give `b` where a lane is not a number.
INFERRY_INLINE Floats minimum(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }
INFERRY_INLINE Floats maximum(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }

INFERRY_INLINE Floats shift_into_exponent(Floats a) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.v), 23))};
}
INFERRY_INLINE Floats zero_where_less(Floats a, Floats b, Floats value) {
  return {_mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_NLT_UQ), value.v)};
}

INFERRY_INLINE float sum_of(Floats a) { return _mm512_reduce_add_ps(a.v); }
INFERRY_INLINE float maximum_of(Floats a) { return _mm512_reduce_max_ps(a.v); }

}  // namespace inferry::avx512
