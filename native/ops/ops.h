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

// output = left + right; or left * right.
struct Combine final : Op {
  Index output, left, right;
  bool multiplies;
  void run(const Step& step) const override;
};

// output = activation(input * input_scale) * output_scale
struct Activate final : Op {
  Index output, input;
  Activation activation;
  float input_scale, output_scale;
  void run(const Step& step) const override;
};

// Keeps `size` columns, from `first` on.
struct Slice final : Op {
  Index output, input, first, size;
  void run(const Step& step) const override;
};

// A causal convolution over positions, for each channel alone. Its recurrent state is the last
// `taps - 1` rows of its input.
struct Convolution final : Op {
  static constexpr Index kMostTaps = 16;
  Index output, input, taps;
  std::vector<float> weights;  // [tap][channel], the oldest position's first.
  std::vector<float> bias;     // Both are padded with zeros to a multiple of 32 channels.
  CachePart state;
  void run(const Step& step) const override;
};

// Grouped-query attention. An input row is its queries, keys and values, in that order.
// Queries and keys are normalized and rotated, both optionally.
//
// With a cache it is causal, and keys and values join the cache: a layer's part of a block holds
// its key-value heads, one after another. With none, every token sees its whole segment, as in an
// encoder, and the pages last only for this op.
struct Attention final : Op {
  Index output, input, rotary;
  Index heads, kv_heads, head_size;
  Index window;  // How many positions a token sees, its own included.
  float scale;
  std::optional<Norm> query_norm, key_norm;
  std::optional<CachePart> cache;
  Index cache_bits;
  bool
      shares_cache;  // An earlier op has stored the keys and values, and the input is only queries.
  void run(const Step& step) const override;

  // Of one key-value head, in one block.
  static constexpr Index head_bytes(Index head_size, Index bits) {
    return (head_size + round_up(head_size, kPanel)) * kBlockTokens * bits / 8;
  }
};

}  // namespace inferry
