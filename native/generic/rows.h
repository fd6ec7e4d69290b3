// Kernels over one row of activations.
#pragma once

#include "generic/math.h"

namespace inferry::INFERRY_ISA {

void rms_norm(const float* x, const float* weight, float epsilon, Index size, float* out) {
  const Index padded = round_up(size, kGroup);
  Floats even = splat(0), odd = splat(0);
  for (Index i = 0; i < padded; i += kGroup) {
    const Floats a = load(x + i), b = load(x + i + kLanes);
    even = multiply_add(a, a, even);
    odd = multiply_add(b, b, odd);
  }
  const Floats scale = splat(1 / sqrtf(sum_of(even + odd) / static_cast<float>(size) + epsilon));
  for (Index i = 0; i < padded; i += kLanes) store(out + i, load(x + i) * scale * load(weight + i));
}

void layer_norm(const float* x, const float* weight, const float* bias, float epsilon, Index size,
                float* out) {
  const Index padded = round_up(size, kGroup);
  Floats sum = splat(0);
  for (Index i = 0; i < padded; i += kLanes) sum = sum + load(x + i);
  const Floats mean = splat(sum_of(sum) / static_cast<float>(size));
  for (Index i = 0; i < padded; i += kLanes) store(out + i, load(x + i) - mean);
  for (Index i = size; i < padded; ++i) out[i] = 0;
  rms_norm(out, weight, epsilon, size, out);
  for (Index i = 0; i < padded; i += kLanes) store(out + i, load(out + i) + load(bias + i));
}

void quantize_row(const float* x, Index size, Index weight_bits, const QuantizedRows& out,
                  Index row) {
  int8_t* codes = out.codes + row * out.code_stride;
  float* scales = out.scales + row * out.group_stride;
  int32_t* starts = out.starts + row * out.group_stride;
  const Index groups = divide_up(size, kGroup);
  const float zero_point = static_cast<float>(1 << (weight_bits - 1));

  // Two passes, so that no group waits for the one before it to be reduced and divided.
  for (Index g = 0; g < groups; ++g) {
    const Floats a = load(x + g * kGroup), b = load(x + g * kGroup + kLanes);
    // x * 0 carries a NaN or an infinity into the scale, so that the result shows it.
    const Floats poison = multiply_add(a, splat(0), b * splat(0));
    scales[g] = maximum_of(maximum(magnitude(a), magnitude(b))) * (1.0f / 127) + sum_of(poison);
  }
  for (Index g = 0; g < groups; ++g) {
    const Floats inverse = splat(scales[g] > 1e-30f ? 1 / scales[g] : 0.0f);
    const Floats a = rounded(load(x + g * kGroup) * inverse);
    const Floats b = rounded(load(x + g * kGroup + kLanes) * inverse);
    store(codes + g * kGroup, a);
    store(codes + g * kGroup + kLanes, b);
    starts[g] = bits_as<int32_t>(kFloatBias - zero_point * sum_of(a + b));
  }
}

// Rotary embedding in the layout of Hugging Face checkpoints: dimension i pairs with i + size / 2.
void rotate(float* head, const float* cosines, const float* sines, Index head_size) {
  const Index half = head_size / 2;
  for (Index i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[half + i] = b * cosines[i] + a * sines[i];
  }
}

// Reads memory as fast as this core can, for measuring bandwidth. Four streams keep more lines in
// flight than one. `size` is a multiple of 64.
float read_memory(const float* data, Index size) {
  Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  for (Index i = 0; i < size / 4; i += kLanes) {
    INFERRY_UNROLL for (int stream = 0; stream < 4; ++stream) {
      const float* at = data + stream * (size / 4) + i;
      prefetch(reinterpret_cast<uintptr_t>(at) + 2048);
      sums[stream] = sums[stream] + load(at);
    }
  }
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

}  // namespace inferry::INFERRY_ISA
