// Elementwise functions of a vector.
#pragma once

#include "generic/common.h"

namespace inferry::INFERRY_ISA {

constexpr float kLargestHalf = 65504.0f;

INFERRY_INLINE Floats clamp(Floats x, float low, float high) {
  return minimum(splat(high), maximum(splat(low), x));
}

INFERRY_INLINE Floats magnitude(Floats x) { return maximum(splat(0) - x, x); }

// To the nearest whole number, ties to even, for |x| < 2^22.
INFERRY_INLINE Floats rounded(Floats x) { return x + splat(kFloatBias) - splat(kFloatBias); }

// exp(x) within 2 units in the last place, as 2^n * exp(r) with |r| <= ln(2) / 2. It is exactly 0
// below -60: masked scores need that, and it keeps slow subnormals out of later products.
INFERRY_INLINE Floats exponential(Floats x) {
  const Floats bounded = clamp(x, -61.0f, 87.0f);
  const Floats biased = multiply_add(bounded, splat(1.44269504f), splat(kFloatBias + 127));
  const Floats n = biased - splat(kFloatBias + 127);
  Floats r = multiply_add(n, splat(-0.693359375f), bounded);  // ln(2) in two parts.
  r = multiply_add(n, splat(2.12194440e-4f), r);
  Floats series = splat(1.0f / 5040);
  series = multiply_add(series, r, splat(1.0f / 720));
  series = multiply_add(series, r, splat(1.0f / 120));
  series = multiply_add(series, r, splat(1.0f / 24));
  series = multiply_add(series, r, splat(1.0f / 6));
  series = multiply_add(series, r, splat(0.5f));
  series = multiply_add(series, r, splat(1));
  series = multiply_add(series, r, splat(1));
  return zero_where_less(x, splat(-60.0f), series * shift_into_exponent(biased));
}

INFERRY_INLINE Floats silu(Floats x) { return x / (splat(1) + exponential(splat(0) - x)); }

INFERRY_INLINE Floats sigmoid(Floats x) {
  return splat(1) / (splat(1) + exponential(minimum(splat(60.0f), splat(0) - x)));
}

// x * (1 + tanh(u)) / 2 with u = sqrt(2 / pi) * (x + 0.044715 x^3), which is x * sigmoid(2u).
INFERRY_INLINE Floats gelu_tanh(Floats x) {
  const Floats exponent = x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f));
  return x / (splat(1) + exponential(minimum(splat(60.0f), exponent)));  // Or it may be subnormal.
}

// x * P(N < x) for a standard normal N. The tail P(N > |x|) is formula 7.1.26 of Abramowitz and
// Stegun, which is within 1e-7.
INFERRY_INLINE Floats gelu(Floats x) {
  const Floats size = magnitude(x);
  const Floats t = splat(1) / multiply_add(size, splat(0.231641888f), splat(1));
  Floats series = splat(0.530702715f);
  series = multiply_add(series, t, splat(-0.726576014f));
  series = multiply_add(series, t, splat(0.710706871f));
  series = multiply_add(series, t, splat(-0.142248368f));
  series = multiply_add(series, t, splat(0.127414796f));
  return maximum(splat(0), x) - size * t * series * exponential(x * x * splat(-0.5f));
}

INFERRY_INLINE Floats hyperbolic_tangent(Floats x) {
  return splat(1) - splat(2) / (splat(1) + exponential(clamp(x + x, -40.0f, 40.0f)));
}

INFERRY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kRelu:
      return maximum(splat(0), x);
    case Activation::kTanh:
      return hyperbolic_tangent(x);
    case Activation::kReluSquared:
      return maximum(splat(0), x) * x;
    case Activation::kSilu:
      return silu(x);
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kCappedSwish:
      return minimum(splat(7), x) * sigmoid(minimum(splat(7), x) * splat(1.702f));
    case Activation::kClampedPlusOne:
      return clamp(x, -7, 7) + splat(1);
    default:
      return x;
  }
}

INFERRY_INLINE float first_lane(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  return lanes[0];
}

}  // namespace inferry::INFERRY_ISA
