// The ops of a plan. Tensors are named by number, and weights outlive the plan.
#pragma once

#include <optional>

#include "plan.h"

namespace inferry {

// RMS normalization; or, with a bias, layer normalization. Both vectors are kept padded with zeros
// to a multiple of 32.
struct Norm {
  Norm(std::vector<float> weights, std::vector<float> biases, float epsilon)
      : weight(std::move(weights)), bias(std::move(biases)), size(weight.size()), epsilon(epsilon) {
    require(bias.empty() || bias.size() == weight.size(), "a norm's bias has a wrong size");
    weight.resize(round_up(size, kGroup));
    if (!bias.empty()) bias.resize(weight.size());
  }
  void apply(const Kernels& kernels, const float* x, float* out) const {
    bias.empty() ? kernels.rms_norm(x, weight.data(), epsilon, size, out)
                 : kernels.layer_norm(x, weight.data(), bias.data(), epsilon, size, out);
  }
  std::vector<float> weight, bias;
  Index size;
  float epsilon;
};

// Normalizes each row, and lays every `group` of them side by side in one.
struct Normalize final : Op {
  Index output, input, group;
  std::optional<Norm> norm;
  void run(const Step& step) const override;
};

// Looks up the batch's tokens among the rows of a matrix. The token -1 - i stands for row i of
// `supplied`, which holds embeddings from elsewhere, such as an image's.
struct Embed final : Op {
  Index output, supplied, residual;
  Index ids;  // Which of the batch's other ids to look up instead; or -1.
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

// output = activation(norm(input) * matrix^T + bias) * factor + residual
// The matrix may be in parts of different formats, whose outputs stand side by side.
struct Linear final : Op {
  Index output, input, factor, residual;
  std::vector<Matrix> parts;
  std::optional<Norm> norm;
  std::vector<float> bias;
  Activation activation;
  bool gated;
  void run(const Step& step) const override;
  Upcoming weights() const override;
};

// One layer's part of every block of the cache: its key-value heads, one after another.
struct LayerCache {
  uint8_t* base;
  Index blocks, block_stride, bits;

  static constexpr Index head_bytes(Index head_size, Index bits) {
    return (head_size + round_up(head_size, kPanel)) * kPage * bits / 8;
  }
};

// Grouped-query attention. An input row is its queries, keys and values, in that order.
// Queries and keys are normalized and rotated, both optionally.
//
// With a cache it is causal, and keys and values join the cache. With none (a null base), every
// token sees its whole segment, as in an encoder, and the pages last only for this op.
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
