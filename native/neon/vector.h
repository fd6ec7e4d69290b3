// Sixteen floats in four NEON registers.
#pragma once

#include <arm_neon.h>

#include "generic/common.h"

namespace inferry::neon {

// 6 rows by 4 registers take 24 of the 32, which leaves four for weights and some for the input.
constexpr int kFloatTileRows = 6;
constexpr int kFloatTileVectors = 1;

struct Floats {
  float32x4_t v[4];
};

// Fills each of a vector's registers with an expression in `i`.
#define INFERRY_QUARTERS(Vector, expression)                           \
  Vector result;                                                       \
  INFERRY_UNROLL for (int i = 0; i < 4; ++i) result.v[i] = expression; \
  return result

INFERRY_INLINE Floats splat(float x) { INFERRY_QUARTERS(Floats, vdupq_n_f32(x)); }
INFERRY_INLINE Floats load(const float* p) { INFERRY_QUARTERS(Floats, vld1q_f32(p + 4 * i)); }
INFERRY_INLINE Floats load(const Half* p) {
  INFERRY_QUARTERS(Floats, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p + 4 * i))));
}
INFERRY_INLINE Floats load(const Bfloat16* p) {
  const auto* words = reinterpret_cast<const uint16_t*>(p);
  INFERRY_QUARTERS(Floats, vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(words + 4 * i), 16)));
}
INFERRY_INLINE Floats load(const int8_t* p) {
  const int16x8_t words[2] = {vmovl_s8(vld1_s8(p)), vmovl_s8(vld1_s8(p + 8))};
  INFERRY_QUARTERS(Floats, vcvtq_f32_s32(i % 2 ? vmovl_high_s16(words[i / 2])
                                               : vmovl_s16(vget_low_s16(words[i / 2]))));
}
INFERRY_INLINE void store(float* p, Floats a) {
  INFERRY_UNROLL for (int i = 0; i < 4; ++i) vst1q_f32(p + 4 * i, a.v[i]);
}
INFERRY_INLINE void store(Half* p, Floats a) {
  INFERRY_UNROLL for (int i = 0; i < 4; ++i) {
    vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.v[i])));
  }
}
INFERRY_INLINE int16x8_t as_words(Floats a, int half) {
  return vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(a.v[2 * half])),
                        vcvtnq_s32_f32(a.v[2 * half + 1]));
}
// The lanes must hold whole numbers that fit.
INFERRY_INLINE void store(int16_t* p, Floats a) {
  vst1q_s16(p, as_words(a, 0));
  vst1q_s16(p + 8, as_words(a, 1));
}
INFERRY_INLINE void store(int8_t* p, Floats a) {
  vst1q_s8(p, vmovn_high_s16(vmovn_s16(as_words(a, 0)), as_words(a, 1)));
}

INFERRY_INLINE Floats operator+(Floats a, Floats b) {
  INFERRY_QUARTERS(Floats, vaddq_f32(a.v[i], b.v[i]));
}
INFERRY_INLINE Floats operator-(Floats a, Floats b) {
  INFERRY_QUARTERS(Floats, vsubq_f32(a.v[i], b.v[i]));
}
INFERRY_INLINE Floats operator*(Floats a, Floats b) {
  INFERRY_QUARTERS(Floats, vmulq_f32(a.v[i], b.v[i]));
}
INFERRY_INLINE Floats operator/(Floats a, Floats b) {
  INFERRY_QUARTERS(Floats, vdivq_f32(a.v[i], b.v[i]));
}
INFERRY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  INFERRY_QUARTERS(Floats, vfmaq_f32(c.v[i], a.v[i], b.v[i]));
}
// Both give `b` where a lane is not a number.
INFERRY_INLINE Floats minimum(Floats a, Floats b) {
  INFERRY_QUARTERS(Floats, vbslq_f32(vcltq_f32(a.v[i], b.v[i]), a.v[i], b.v[i]));
}
INFERRY_INLINE Floats maximum(Floats a, Floats b) {
  INFERRY_QUARTERS(Floats, vbslq_f32(vcgtq_f32(a.v[i], b.v[i]), a.v[i], b.v[i]));
}

INFERRY_INLINE Floats shift_into_exponent(Floats a) {
  INFERRY_QUARTERS(Floats, vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.v[i]), 23)));
}
INFERRY_INLINE Floats zero_where_less(Floats a, Floats b, Floats value) {
  INFERRY_QUARTERS(Floats, vbslq_f32(vcltq_f32(a.v[i], b.v[i]), vdupq_n_f32(0), value.v[i]));
}

INFERRY_INLINE float sum_of(Floats a) {
  return vaddvq_f32(vaddq_f32(vaddq_f32(a.v[0], a.v[2]), vaddq_f32(a.v[1], a.v[3])));
}
INFERRY_INLINE float maximum_of(Floats a) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a.v[0], a.v[2]), vmaxq_f32(a.v[1], a.v[3])));
}

}  // namespace inferry::neon
