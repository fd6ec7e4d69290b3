// Sixteen floats in an array, with loops that a compiler can vectorize for any processor.
#pragma once

#include "generic/common.h"

namespace inferry::portable {

constexpr int kFloatTileRows = 3;
constexpr int kFloatTileVectors = 1;

struct Floats {
  float v[kLanes];
};

template <class Lane>
INFERRY_INLINE Floats each_lane(const Lane& lane) {
  Floats result;
  for (int i = 0; i < kLanes; ++i) result.v[i] = lane(i);
  return result;
}

// Finite values only. Multiplying by 2^112 moves the exponent's bias, subnormals included.
INFERRY_INLINE float from_half(Half half) {
  const uint32_t bits = (half & 0x8000u) << 16 | (half & 0x7FFFu) << 13;
  return bits_as<float>(bits) * 0x1p112f;
}

// Values within float16's range only. Rounds to nearest, ties to even.
INFERRY_INLINE Half to_half(float value) {
  const uint32_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000u;
  const float magnitude = fabsf(value);
  if (magnitude < 0x1p-14f) {  // Subnormal: the last place of 0.5 is float16's smallest step.
    return static_cast<Half>(sign | (bits_as<uint32_t>(magnitude + 0.5f) & 0x7FFu));
  }
  const uint32_t bits = bits_as<uint32_t>(magnitude) - (112u << 23);
  return static_cast<Half>(sign | (bits + 0xFFFu + (bits >> 13 & 1u)) >> 13);
}

INFERRY_INLINE Floats splat(float x) {
  return each_lane([&](int) { return x; });
}
INFERRY_INLINE Floats load(const float* p) {
  return each_lane([&](int i) { return p[i]; });
}
INFERRY_INLINE Floats load(const Half* p) {
  return each_lane([&](int i) { return from_half(p[i]); });
}
INFERRY_INLINE Floats load(const Bfloat16* p) {
  return each_lane([&](int i) { return bits_as<float>(static_cast<uint32_t>(p[i]) << 16); });
}
INFERRY_INLINE Floats load(const int8_t* p) {
  return each_lane([&](int i) { return static_cast<float>(p[i]); });
}
INFERRY_INLINE void store(float* p, Floats a) {
  for (int i = 0; i < kLanes; ++i) p[i] = a.v[i];
}
INFERRY_INLINE void store(Half* p, Floats a) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_half(a.v[i]);
}
// The lanes must hold whole numbers that fit.
INFERRY_INLINE void store(int16_t* p, Floats a) {
  for (int i = 0; i < kLanes; ++i)
    p[i] = static_cast<int16_t>(bits_as<int32_t>(a.v[i] + kFloatBias));
}
INFERRY_INLINE void store(int8_t* p, Floats a) {
  for (int i = 0; i < kLanes; ++i) {
    p[i] = static_cast<int8_t>(bits_as<int32_t>(a.v[i] + kFloatBias));
  }
}

INFERRY_INLINE Floats operator+(Floats a, Floats b) {
  return each_lane([&](int i) { return a.v[i] + b.v[i]; });
}
INFERRY_INLINE Floats operator-(Floats a, Floats b) {
  return each_lane([&](int i) { return a.v[i] - b.v[i]; });
}
INFERRY_INLINE Floats operator*(Floats a, Floats b) {
  return each_lane([&](int i) { return a.v[i] * b.v[i]; });
}
INFERRY_INLINE Floats operator/(Floats a, Floats b) {
  return each_lane([&](int i) { return a.v[i] / b.v[i]; });
}
INFERRY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef FP_FAST_FMAF
  return each_lane([&](int i) { return fmaf(a.v[i], b.v[i], c.v[i]); });
#else
  return a * b + c;
#endif
}
// Both give `b` where a lane is not a number.
INFERRY_INLINE Floats minimum(Floats a, Floats b) {
  return each_lane([&](int i) { return a.v[i] < b.v[i] ? a.v[i] : b.v[i]; });
}
INFERRY_INLINE Floats maximum(Floats a, Floats b) {
  return each_lane([&](int i) { return a.v[i] > b.v[i] ? a.v[i] : b.v[i]; });
}

INFERRY_INLINE Floats shift_into_exponent(Floats a) {
  return each_lane([&](int i) { return bits_as<float>(bits_as<uint32_t>(a.v[i]) << 23); });
}
INFERRY_INLINE Floats zero_where_less(Floats a, Floats b, Floats value) {
  return each_lane([&](int i) { return a.v[i] < b.v[i] ? 0.0f : value.v[i]; });
}

INFERRY_INLINE float sum_of(Floats a) {
  for (int width = kLanes / 2; width; width /= 2) {
    for (int i = 0; i < width; ++i) a.v[i] += a.v[i + width];
  }
  return a.v[0];
}
INFERRY_INLINE float maximum_of(Floats a) {
  float result = a.v[0];
  for (int i = 1; i < kLanes; ++i) result = result > a.v[i] ? result : a.v[i];
  return result;
}

}  // namespace inferry::portable
