#include "ops/ops.h"
#include "ops/recurrent.h"

namespace inferry {
namespace {

// With fewer outputs than this, the work is less than waking the other threads.
constexpr Index kFewestSharedOutputs = 4096;

// One thread's channels of one sequence.
class ChannelRun {
 public:
  // `scratch` has room for a row of these channels for each tap.
  ChannelRun(const Convolution& op, const Step& step, const Segment& segment, Index first,
             Index count, float* scratch)
      : op_(op),
        step_(step),
        segment_(segment),
        width_(op.bias.size()),
        first_(first),
        count_(count) {
    for (Index tap = 0; tap < op.taps; ++tap) signals_[tap] = scratch + tap * count;
  }

  void run() {
    load_state();
    for_pieces(op_.state, segment_, [&](Index first, Index end, float* saved) {
      for (Index index = first; index < end; ++index) convolve(segment_.first_row + index);
      if (saved) save_state(saved);
    });
  }

 private:
  void load_state() {
    for (Index row = 0; row + 1 < op_.taps; ++row) {
      if (segment_.first_position == 0) {
        std::fill_n(signals_[row], count_, 0.0f);
      } else {
        const float* state = state_in(op_.state, segment_, 0);
        std::copy_n(state + row * width_ + first_, count_, signals_[row]);
      }
    }
  }

  void convolve(Index row) {
    const float* in = step_.tensors[op_.input].row(row) + first_;
    step_.kernels.convolve_row(
        {signals_, op_.gated ? in + 2 * width_ : in, op_.gated ? in : nullptr,
         op_.gated ? in + width_ : nullptr, op_.weights.data() + first_, op_.bias.data() + first_,
         op_.taps, width_, count_, op_.activation, step_.tensors[op_.output].row(row) + first_});
    // The oldest row makes room for the next.
    std::rotate(signals_, signals_ + 1, signals_ + op_.taps);
  }

  void save_state(float* state) const {
    for (Index row = 0; row + 1 < op_.taps; ++row) {
      std::copy_n(signals_[row], count_, state + row * width_ + first_);
    }
  }

  const Convolution& op_;
  const Step& step_;
  const Segment& segment_;
  const Index width_, first_, count_;
  float* signals_[Convolution::kMostTaps];  // The past rows, the oldest first, and room for one.
};

}  // namespace

void Convolution::run(const Step& step) const {
  const Batch& batch = step.batch;
  const Tensor& in = step.tensors.at(input);
  const Index width = bias.size();
  require(in.rows() == Index(batch.tokens.size()) && in.width() == (gated ? 3 : 1) * width,
          "the convolution's input has a wrong shape");
  require_states(batch, state);
  step.tensors[output].reshape(in.rows(), width);
  step.cost->float_products += double(in.rows()) * width * taps;

  // Threads share out the channels and not the sequences. Each then takes the sequences in order,
  // so that one may start from a state that an earlier one saves in this same step.
  const Index threads = in.rows() * width < kFewestSharedOutputs ? 1 : step.pool.active();
  const Index share = round_up(divide_up(width, threads), kGroup);
  const auto scratch = step.thread_scratch<float>(taps * share);
  step.pool.run(divide_up(width, share), [&](Index task, int thread) {
    const Index first = task * share, count = std::min(share, width - first);
    float* own = scratch.first + thread * scratch.second;
    for (const Segment& segment : batch.segments) {
      ChannelRun(*this, step, segment, first, count, own).run();
    }
  });
}

}  // namespace inferry
