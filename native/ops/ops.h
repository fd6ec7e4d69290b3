// The ops of a plan. Tensors are named by number, and weights outlive the plan.
#pragma once

#include <optional>

#include "plan.h"

namespace inferry {

// RMS normalization. Its weight is kept padded with zeros to a multiple of 32.
struct Norm {
  Norm(const float* values, Index count, float epsilon)
      : weight(values, values + count), size(count), epsilon(epsilon) {
    weight.resize(round_up(count, kGroup));
  }
  void apply(const Kernels& kernels, const float* x, float* out) const {
    kernels.rms_norm(x, weight.data(), epsilon, size, out);
  }
  std::vector<float> weight;
  Index size;
  float epsilon;
};

// Looks up the batch's tokens among the rows of a matrix.
struct Embed final : Op {
  Index output;
  Matrix matrix;
  void run(const Step& step) const override;
};

// Keeps the batch's selected rows.
struct Select final : Op {
  Index output, input;
  void run(const Step& step) const override;
};

// For each row's position: the cosines of position * frequency, then the sines, times `scale`.
struct RotaryTable final : Op {
  Index output;
  std::vector<float> frequencies;
  float scale;
  void run(const Step& step) const override;
};

// output = activation(norm(input) * matrix^T + bias) + residual
struct Linear final : Op {
  Index output, input, residual;
  Matrix matrix;
  std::optional<Norm> norm;
  std::vector<float> bias;
  Activation activation;
  void run(const Step& step) const override;
};

// One layer's part of every block of the cache: its key-value heads, one after another.
struct LayerCache {
  uint8_t* base;
  Index blocks, block_stride, bits;

  static constexpr Index head_bytes(Index head_size, Index bits) {
    return (head_size + round_up(head_size, kPanel)) * kPage * bits / 8;
  }
};

// Causal grouped-query attention. An input row is its queries, keys and values, in that order.
// Queries and keys are normalized (optionally) and rotated, and keys and values join the cache.
struct Attention final : Op {
  Index output, input, rotary;
  Index heads, kv_heads, head_size;
  Index window;  // How many positions a token sees, its own included.
  float scale;
  std::optional<Norm> query_norm, key_norm;
  LayerCache cache;
  void run(const Step& step) const override;
};

}  // namespace inferry
