#include <cmath>
#include <functional>

#include "ops/ops.h"
#include "ops/recurrent.h"
#include "prefetch.h"

namespace inferry {
namespace {

// Tokens that the kernel takes at once. Their queries and keys (16 KB, for heads of 128) share the
// first-level cache with a strip of the state.
constexpr Index kRunTokens = 16;
// What transformers adds to a query's or a key's squared length.
constexpr float kLengthEpsilon = 1e-6f;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A norm that gives a head this length.
Norm norm_to_length(Index size, float length) {
  const float gain = length / std::sqrt(static_cast<float>(size));
  return {std::vector<float>(size, gain), {}, kLengthEpsilon / static_cast<float>(size)};
}

// One value head, on one thread.
class HeadRun {
 public:
  HeadRun(const DeltaNet& op, const Step& step, const Norm& query_norm, const Norm& key_norm,
          Index head, float* scratch)
      : op_(op),
        step_(step),
        query_norm_(query_norm),
        key_norm_(key_norm),
        head_(head),
        key_stride_(round_up(op.key_size, kGroup)),
        value_stride_(round_up(op.value_size, kPanel)),
        queries_(scratch),
        keys_(queries_ + kRunTokens * key_stride_),
        values_(keys_ + kRunTokens * key_stride_),
        outputs_(values_ + kRunTokens * value_stride_),
        spare_state_(outputs_ + kRunTokens * value_stride_) {}

  static Index scratch_floats(const DeltaNet& op) {
    const Index values = round_up(op.value_size, kPanel);
    return 2 * kRunTokens * (round_up(op.key_size, kGroup) + values) + op.key_size * values;
  }

  void run(const Segment& segment) {
    const CachePart& part = op_.states[head_];
    const float* state = spare_state_;
    if (segment.first_position == 0) {
      std::fill_n(spare_state_, op_.key_size * value_stride_, 0.0f);
    } else {
      state = state_in(part, segment, 0);
    }
    for_pieces(part, segment, [&](Index first, Index end, float* saved) {
      float* after = saved ? saved : spare_state_;
      for (; first < end; first += kRunTokens, state = after) {
        advance(segment.first_row + first, std::min(kRunTokens, end - first), state, after);
      }
    });
  }

 private:
  void advance(Index first_row, Index tokens, const float* before, float* after) {
    for (Index token = 0; token < tokens; ++token) prefetch_token(first_row + token);
    for (Index token = 0; token < tokens; ++token) read_token(first_row + token, token);
    step_.kernels.delta_rule({queries_, keys_, values_, decays_, rates_, tokens, op_.key_size,
                              key_stride_, value_stride_, before, after, outputs_});
    for (Index token = 0; token < tokens; ++token) write_token(first_row + token, token);
  }

  const float* query_of(Index row) const {
    return step_.tensors[op_.input].row(row) + op_.key_head_of[head_] * op_.key_size;
  }
  const float* key_of(Index row) const { return query_of(row) + op_.key_heads * op_.key_size; }
  const float* value_of(Index row) const {
    const Index first_value = 2 * op_.key_heads * op_.key_size;
    return step_.tensors[op_.input].row(row) + first_value + head_ * op_.value_size;
  }
  const float* gate_of(Index row) const {
    return step_.tensors[op_.gate].row(row) + head_ * op_.value_size;
  }

  // A head's tokens lie a whole row apart, where no hardware prefetcher looks.
  void prefetch_token(Index row) const {
    const auto fetch = [](const float* values, Index size) {
      for (Index at = 0; at < size; at += kLanes)
        prefetch(reinterpret_cast<uintptr_t>(values + at));
    };
    fetch(query_of(row), op_.key_size);
    fetch(key_of(row), op_.key_size);
    fetch(value_of(row), op_.value_size);
    fetch(gate_of(row), op_.value_size);
  }

  static void copy_padded(const float* values, Index size, float* out) {
    std::fill(std::copy_n(values, size, out), out + round_up(size, kGroup), 0.0f);
  }

  void read_token(Index row, Index token) {
    float *query = queries_ + token * key_stride_, *key = keys_ + token * key_stride_;
    copy_padded(query_of(row), op_.key_size, query);
    copy_padded(key_of(row), op_.key_size, key);
    copy_padded(value_of(row), op_.value_size, values_ + token * value_stride_);
    query_norm_.apply(step_.kernels, query, query);
    key_norm_.apply(step_.kernels, key, key);

    rates_[token] = 1 / (1 + std::exp(-step_.tensors[op_.rates].row(row)[head_]));
    const float time =
        softplus(step_.tensors[op_.decays].row(row)[head_] + op_.decay_biases[head_]);
    const float exponent = op_.decay_scales[head_] * time;
    decays_[token] = exponent < -60 ? 0 : std::exp(exponent);  // Subnormals would be slow.
  }

  void write_token(Index row, Index token) const {
    float *output = outputs_ + token * value_stride_, *gate = values_;  // The values are used up.
    op_.norm->apply(step_.kernels, output, output);
    copy_padded(gate_of(row), op_.value_size, gate);
    step_.kernels.activate_row(gate, Activation::kSilu, 1, 1, value_stride_, gate);
    const Tensor& out = step_.tensors[op_.output];
    float* end = std::transform(output, output + op_.value_size, gate,
                                out.row(row) + head_ * op_.value_size, std::multiplies());
    if (head_ + 1 == Index(op_.states.size())) std::fill(end, out.row(row + 1), 0.0f);
  }

  const DeltaNet& op_;
  const Step& step_;
  const Norm &query_norm_, &key_norm_;
  const Index head_, key_stride_, value_stride_;
  float *const queries_, *const keys_, *const values_, *const outputs_, *const spare_state_;
  float decays_[kRunTokens], rates_[kRunTokens];
};

}  // namespace

void DeltaNet::run(const Step& step) const {
  const Index rows = step.batch.tokens.size(), heads = states.size();
  const auto has_shape = [&](Index tensor, Index width) {
    return step.tensors.at(tensor).rows() == rows && step.tensors[tensor].width() >= width;
  };
  require(has_shape(input, 2 * key_heads * key_size + heads * value_size) &&
              has_shape(gate, heads * value_size) && has_shape(rates, heads) &&
              has_shape(decays, heads),
          "an input of the DeltaNet has a wrong shape");
  for (const CachePart& state : states) require_states(step.batch, state);
  step.tensors[output].reshape(rows, round_up(heads * value_size, kGroup));
  step.cost->float_products += 4.0 * rows * heads * key_size * value_size;
  step.cost->bytes += 2.0 * step.batch.segments.size() * heads * state_bytes(key_size, value_size);

  const Norm query_norm = norm_to_length(key_size, 1 / std::sqrt(static_cast<float>(key_size)));
  const Norm key_norm = norm_to_length(key_size, 1);
  // Threads share out the heads, and take the sequences in order, as for a convolution.
  const auto scratch = step.thread_scratch<float>(HeadRun::scratch_floats(*this));
  step.pool.run(heads, [&](Index head, int thread) {
    HeadRun own(*this, step, query_norm, key_norm, head, scratch.first + thread * scratch.second);
    for (const Segment& segment : step.batch.segments) own.run(segment);
  });
}

}  // namespace inferry
