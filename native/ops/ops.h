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

// Lays every `group` rows of `size` values side by side in one. Each may be normalized first.
struct Normalize final : Op {
  Index output, input, size, group;
  std::optional<Norm> norm;
  void run(const Step& step) const override;
};

// Looks up the batch's tokens among the rows of a matrix.
struct Embed final : Op {
  Index output, residual;
  bool has_gaps;  // Whether a token may be negative. It gets zeros, for `AddSupplied` to fill.
  Index ids;      // Which of the batch's other ids to look up instead; or -1.
  Matrix matrix;
  void run(const Step& step) const override;
};

// Adds what comes from elsewhere, such as an image's embeddings: the token -1 - i stands for row i
// of `supplied`. Such a row has several parts side by side, each as wide as the input.
struct AddSupplied final : Op {
  Index output, input, supplied, part;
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
  // For each frequency, which of the batch's other ids are its positions; or empty. In a batch with
  // no other ids, every axis has the token's place in its sequence.
  std::vector<int32_t> axes;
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
  Activation activation, up_activation;
  bool gated;
  void run(const Step& step) const override;
  Upcoming weights() const override;
};

// A mixture of experts is three kinds of op. `Route` chooses each token's experts, `ExpertLinear`
// multiplies, and `MixExperts` sums. The rows between them are "slots": one for each pair of a
// token and one of its experts, sorted by expert.
struct Mixture {
  Index routing;  // The tensor that `Route` wrote.
  Index experts, chosen;
};

// From each row's logits: the numbers of the experts with the highest scores, then their weights.
struct Route final : Op {
  Index output, input;
  Index experts, chosen;
  bool sigmoid;                    // Otherwise the scores are a softmax.
  bool normalizes;                 // Whether the weights are the scores over the chosen ones' sum.
  std::vector<float> choice_bias;  // If not empty, it is added to a sigmoid for the choice alone.
  std::vector<float> scales;       // A factor on each expert's weight.
  void run(const Step& step) const override;
};

// As `Linear`, for each slot with its own expert. The matrix and the bias stack those of all.
struct ExpertLinear final : Op {
  Index output, input, factor;
  Mixture mixture;
  bool reads_slots;  // Otherwise the input has a row for each token.
  Matrix matrix;
  std::optional<Norm> norm;
  std::vector<float> bias;
  Activation activation, up_activation;
  bool gated;
  void run(const Step& step) const override;
};

// output = residual + the sum of a token's slots, each times its weight.
struct MixExperts final : Op {
  Index output, input, residual;
  Mixture mixture;
  void run(const Step& step) const override;
};

enum class Combination {
  kAdd,
  kMultiply,
  kScaleRows,  // Each left row, times the first value of the right one.
};

struct Combine final : Op {
  Index output, left, right;
  Combination combination;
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

// output = Hadamard(input[order] * signs), block by block; or its inverse, signs * Hadamard(input).
struct Hadamard final : Op {
  Index output, input, block;
  std::vector<float> signs;
  std::vector<int32_t> order;  // The input's column for each of the signs; or empty.
  bool inverse;
  void run(const Step& step) const override;
};

// A causal convolution over positions, for each channel alone, and then an activation. Its
// recurrent state is the last `taps - 1` rows of its signal.
struct Convolution final : Op {
  static constexpr Index kMostTaps = 16;
  Index output, input, taps;
  std::vector<float> weights;  // [tap][channel], the oldest position's first.
  std::vector<float> bias;     // Both are padded with zeros to a multiple of 32 channels.
  Activation activation;
  bool gated;  // An input row is then a factor on the signal, one on the output, and the signal.
  CachePart state;
  void run(const Step& step) const override;
};

// Gated DeltaNet, which `DeltaRun` describes. An input row is the queries, keys and values.
//
// Queries and keys are scaled to length 1. For each value head, a token's rate is the sigmoid of
// its column of `rates`, and its decay is exp(decay_scale * softplus(`decays` + decay_bias)). The
// head's output is normalized, and multiplied by the SiLU of its part of `gate`.
struct DeltaNet final : Op {
  Index output, input, gate, rates, decays;
  Index key_heads, key_size, value_size;
  std::vector<int32_t> key_head_of;  // This and the next three have one for each value head.
  std::vector<float> decay_scales, decay_biases;
  std::vector<CachePart> states;
  std::optional<Norm> norm;
  void run(const Step& step) const override;

  static constexpr Index state_bytes(Index key_size, Index value_size) {
    return key_size * round_up(value_size, kPanel) * sizeof(float);
  }
};

// Grouped-query attention. An input row is its queries, keys and values, in that order.
// Each may be normalized, and the first `rotated` dimensions of queries and keys are rotated.
//
// With a cache, keys and values join it: a layer's part of a block holds its key-value heads, one
// after another. With none, a segment is a whole text, and the plan's own pages serve until the
// next such op. Only then may attention be other than causal. A text that is too long to run at
// once goes slice by slice through an op that `stores_only`, and then one that `shares_cache`.
struct Attention final : Op {
  Index output, input, rotary;
  Index heads, kv_heads, head_size, rotated;
  bool causal;
  // How many positions a token sees up to its own, and unless it is causal, from its own on.
  Index window;
  // If not empty: for each head, what a score gains where the key is from 1 - `bias_reach` to
  // `bias_reach` - 1 positions after the query. A block's worth of zeros follows each head's.
  std::vector<float> distance_bias;
  Index bias_reach = 0;
  float scale;
  // The scale is multiplied by 1 + growth * ln(1 + position / growth_period), in whole periods.
  float growth;
  Index growth_period;
  std::vector<float> sinks;  // If not empty: for each head, the score of a key with no value.
  std::optional<Norm> query_norm, key_norm, value_norm;
  bool keys_as_values;  // The input has no values: they are the keys, as they come in.
  std::optional<CachePart> cache;
  Index cache_bits;
  // An earlier op has stored the keys and values, and the input is only queries.
  bool shares_cache;
  bool stores_only;  // The input has no queries, and the output is empty.
  bool selected;     // With a shared cache, the input may have only the batch's selected rows.
  void run(const Step& step) const override;

  // These extra lines keep a head's part of the plan's own pages from all falling into the same
  // sets of the processor's caches.
  static constexpr Index kOwnPagePadding = 65 * kLine;

  // Of one key-value head, in one block.
  static constexpr Index head_bytes(Index head_size, Index bits) {
    const Index scales = bits == 32 ? 0 : sizeof(TokenScales<kBlockTokens>);
    return scales + 2 * round_up(head_size, kPanel) * kBlockTokens * bits / 8;
  }
};

}  // namespace inferry
