#include "ops/ops.h"

namespace inferry {
namespace {

// With fewer rows than this, the work is less than waking the other threads.
constexpr Index kFewestSharedRows = 8;

// One thread's channels of one sequence.
class ChannelRun {
 public:
  // `past` is scratch for the state's rows of these channels.
  ChannelRun(const Convolution& op, const Step& step, const Segment& segment, Index first,
             Index count, float* past)
      : op_(op),
        step_(step),
        segment_(segment),
        table_(segment.tables[op.state.group]),
        in_(step.tensors[op.input]),
        first_(first),
        count_(count),
        past_(past) {}

  void run() const {
    load_state();
    for (Index index = 0; index < segment_.rows; ++index) convolve(index);
    for (size_t save = 0; save < segment_.state_ends.size(); ++save) {
      save_state(1 + save, segment_.state_ends[save] - segment_.first_position);
    }
  }

 private:
  Index past_rows() const { return op_.taps - 1; }

  float* state_row(Index block, Index row) const {
    auto* state = reinterpret_cast<float*>(op_.state.in_block(table_, block));
    return state + row * in_.width() + first_;
  }

  // The input at an index of the segment. A negative one lies before it.
  const float* input_row(Index index) const {
    if (index < 0) return past_ + (past_rows() + index) * count_;
    return in_.row(segment_.first_row + index) + first_;
  }

  // A copy, because a later state may be saved to the same block.
  void load_state() const {
    for (Index row = 0; row < past_rows(); ++row) {
      if (segment_.first_position == 0) {
        std::fill_n(past_ + row * count_, count_, 0.0f);
      } else {
        std::copy_n(state_row(0, row), count_, past_ + row * count_);
      }
    }
  }

  void convolve(Index index) const {
    const float* inputs[Convolution::kMostTaps];
    for (Index tap = 0; tap < op_.taps; ++tap) inputs[tap] = input_row(index - past_rows() + tap);
    float* out = step_.tensors[op_.output].row(segment_.first_row + index) + first_;
    step_.kernels.convolve_row(inputs, op_.weights.data() + first_, op_.taps, in_.width(),
                               op_.bias.data() + first_, count_, out);
  }

  // The state after the segment's first `rows` rows.
  void save_state(Index block, Index rows) const {
    for (Index row = 0; row < past_rows(); ++row) {
      std::copy_n(input_row(rows - past_rows() + row), count_, state_row(block, row));
    }
  }

  const Convolution& op_;
  const Step& step_;
  const Segment& segment_;
  const PageTable& table_;
  const Tensor& in_;
  const Index first_, count_;
  float* past_;
};

}  // namespace

void Convolution::run(const Step& step) const {
  const Batch& batch = step.batch;
  const Tensor& in = step.tensors.at(input);
  const Index width = bias.size();
  require(in.rows() == Index(batch.tokens.size()) && in.width() == width,
          "the convolution's input has a wrong shape");
  for (const Segment& segment : batch.segments) {
    const Index first_block = segment.first_position == 0 ? 1 : 0;
    batch.require_blocks(state, segment, first_block, 1 + segment.state_ends.size());
  }
  step.tensors[output].reshape(in.rows(), width);
  step.cost->float_products += double(in.rows()) * width * taps;

  // Threads share out the channels and not the sequences. Each then takes the sequences in order,
  // so that one may start from a state that an earlier one saves in this same step.
  const Index threads = in.rows() < kFewestSharedRows ? 1 : step.pool.active();
  const Index share = round_up(divide_up(width, threads), kGroup);
  const auto scratch = step.thread_scratch<float>(taps * share);
  step.pool.run(divide_up(width, share), [&](Index task, int thread) {
    const Index first = task * share, count = std::min(share, width - first);
    float* past = scratch.first + thread * scratch.second;
    for (const Segment& segment : batch.segments) {
      ChannelRun(*this, step, segment, first, count, past).run();
    }
  });
}

}  // namespace inferry
