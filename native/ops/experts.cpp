// A mixture of experts. A step reads the weights of the experts that its tokens chose, once each.
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops/ops.h"
#include "ops/products.h"

namespace inferry {
namespace {

// Sorts a step's pairs of a token and an expert by expert, and then by token.
class Slots {
 public:
  Slots(const Mixture& mixture, const Step& step)
      : routing_(step.tensors.at(mixture.routing)),
        chosen_(mixture.chosen),
        firsts_(mixture.experts + 1) {
    require(routing_.width() >= 2 * chosen_, "the routing has a wrong shape");
    ranks_.reserve(count());
    for (Index token = 0; token < tokens(); ++token) {
      for (Index choice = 0; choice < chosen_; ++choice) {
        const float number = routing_.row(token)[choice];
        require(number >= 0 && number < mixture.experts, "no such expert");
        ranks_.push_back(firsts_[expert(token, choice) + 1]++);
      }
    }
    std::partial_sum(firsts_.begin(), firsts_.end(), firsts_.begin());
  }

  Index tokens() const { return routing_.rows(); }
  Index count() const { return tokens() * chosen_; }
  Index expert(Index token, Index choice) const { return Index(routing_.row(token)[choice]); }
  float weight(Index token, Index choice) const { return routing_.row(token)[chosen_ + choice]; }
  // Among the slots of its expert.
  Index rank(Index token, Index choice) const { return ranks_[token * chosen_ + choice]; }
  Index slot(Index token, Index choice) const {
    return firsts_[expert(token, choice)] + rank(token, choice);
  }
  RowRange of_expert(Index expert) const {
    return {firsts_[expert], firsts_[expert + 1] - firsts_[expert]};
  }

 private:
  const Tensor& routing_;
  const Index chosen_;
  std::vector<int32_t> firsts_, ranks_;
};

// Puts the numbers of the highest scores first, best first. Of equal ones, the earlier wins.
void choose_highest(const float* scores, Index count, Index chosen, float* numbers) {
  const auto score_at = [&](Index place) { return scores[Index(numbers[place])]; };
  for (Index candidate = 0; candidate < count; ++candidate) {
    Index place = std::min(candidate, chosen);
    for (; place > 0 && scores[candidate] > score_at(place - 1); --place) {
      if (place < chosen) numbers[place] = numbers[place - 1];
    }
    if (place < chosen) numbers[place] = static_cast<float>(candidate);
  }
}

// Returns what the weights must be divided by.
float route_by_softmax(const Route& op, const float* logits, float* numbers, float* weights) {
  choose_highest(logits, op.experts, op.chosen, numbers);
  const float highest = logits[Index(numbers[0])];
  for (Index i = 0; i < op.chosen; ++i) weights[i] = std::exp(logits[Index(numbers[i])] - highest);
  if (op.normalizes) return std::accumulate(weights, weights + op.chosen, 0.0f);
  float total = 0;
  for (Index i = 0; i < op.experts; ++i) total += std::exp(logits[i] - highest);
  return total;
}

float route_by_sigmoid(const Route& op, const float* logits, float* scores, float* numbers,
                       float* weights) {
  const auto sigmoid = [](float x) { return 1 / (1 + std::exp(-x)); };
  for (Index i = 0; i < op.experts; ++i) {
    scores[i] = sigmoid(logits[i]) + (op.choice_bias.empty() ? 0 : op.choice_bias[i]);
  }
  choose_highest(scores, op.experts, op.chosen, numbers);
  for (Index i = 0; i < op.chosen; ++i) weights[i] = sigmoid(logits[Index(numbers[i])]);
  // Unlike a softmax's, these may all be zero.
  return op.normalizes ? std::accumulate(weights, weights + op.chosen, 0.0f) + 1e-6f : 1;
}

// Copies a row of codes, with its runs' numbers, to a place in other tiles.
void copy_quantized(const QuantizedLayout& layout, const QuantizedRows& from, Index from_row,
                    const QuantizedRows& to, Index to_row) {
  const Index room = layout.room, runs = layout.runs;
  const Index from_tile = from_row / from.height * room, from_place = from_row % from.height;
  const Index to_tile = to_row / to.height * room, to_place = to_row % to.height;
  const int8_t* source = from.codes + from_tile * layout.row_bytes + from_place * kGroup;
  int8_t* target = to.codes + to_tile * layout.row_bytes + to_place * kGroup;
  for (Index at = 0; at < layout.row_bytes * room; at += kGroup * room) {
    std::memcpy(target + at, source + at, kGroup);
  }
  for (Index run = 0; run < runs; ++run) {
    const Index read = from_tile * runs + run * room + from_place;
    const Index written = to_tile * runs + run * room + to_place;
    to.scales[written] = from.scales[read];
    to.starts[written] = from.starts[read];
  }
  std::copy_n(from.sums + from_row * runs, runs, to.sums + to_row * runs);
}

class ExpertRun {
 public:
  ExpertRun(const ExpertLinear& op, const Step& step)
      : op_(op),
        step_(step),
        in_(step.tensors.at(op.input)),
        slots_(op.mixture, step),
        panels_(op.matrix.panels / op.mixture.experts),
        width_(panels_ * (op.gated ? kLanes : kPanel)) {}

  void run() {
    require(in_.rows() == (op_.reads_slots ? slots_.count() : slots_.tokens()) &&
                in_.width() == op_.matrix.columns,
            "the experts' input has a wrong shape");
    require(op_.factor < 0 || (step_.tensors[op_.factor].rows() == slots_.count() &&
                               step_.tensors[op_.factor].width() == width_),
            "the factor has a wrong shape");
    step_.tensors[op_.output].reshape(slots_.count(), width_);
    plan_products();
    prepare_inputs();

    // One round covers all the experts: a task is a panel of one of them, for a block of its rows.
    const auto scratch = step_.thread_scratch<uint8_t>(op_.matrix.columns * kScratchPerColumn);
    step_.pool.expect({});
    step_.pool.run(blocks_.size() * panels_, [&](Index task, int thread) {
      const Block& block = blocks_[task / panels_];
      step_.kernels.multiply_panel(products_[block.product], task % panels_, block.rows.first,
                                   block.rows.count, scratch.first + thread * scratch.second);
    });
  }

 private:
  struct Block {
    Index product;
    RowRange rows;
  };

  bool takes_floats() const { return op_.matrix.format.coding == Coding::kFloats; }

  Index bytes_for(Index rows) const {
    return takes_floats() ? rows * input_bytes(op_.matrix)
                          : QuantizedLayout(step_.kernels, op_.matrix, rows).bytes();
  }

  // Gives each chosen expert a product, with room for its inputs.
  void plan_products() {
    std::vector<Index> used;
    Index bytes = 0;
    for (Index expert = 0; expert < op_.mixture.experts; ++expert) {
      const Index rows = slots_.of_expert(expert).count;
      if (rows == 0) continue;
      used.push_back(expert);
      bytes += bytes_for(rows);
    }
    int8_t* memory = step_.shared.reserve<int8_t>(bytes);
    product_of_.resize(op_.mixture.experts);
    products_.reserve(used.size());
    for (const Index expert : used) {
      const Index rows = slots_.of_expert(expert).count;
      product_of_[expert] = products_.size();
      products_.push_back(product_for(expert, memory));
      memory += bytes_for(rows);
      count_product(step_, products_.back().matrix, rows);
      const Index blocks = blocks_for(op_.matrix, rows);
      for (Index block = 0; block < blocks; ++block) {
        blocks_.push_back({product_of_[expert], block_of(products_.back(), rows, block, blocks)});
      }
    }
  }

  Product product_for(Index expert, int8_t* inputs) const {
    const RowRange slots = slots_.of_expert(expert);
    Product product{panels_of(op_.matrix, expert * panels_, panels_)};
    if (takes_floats()) {
      product.floats = reinterpret_cast<float*>(inputs);
    } else {
      product.quantized = QuantizedLayout(step_.kernels, op_.matrix, slots.count).at(inputs);
    }
    product.bias = op_.bias.empty() ? nullptr : op_.bias.data() + expert * panels_ * kPanel;
    product.factor = op_.factor < 0 ? nullptr : step_.tensors[op_.factor].row(slots.first);
    product.activation = op_.activation;
    product.gated = op_.gated;
    product.up_activation = op_.up_activation;
    product.out = step_.tensors[op_.output].row(slots.first);
    product.out_stride = width_;
    return product;
  }

  // A token's row is normalized and quantized once, and copied for its other experts.
  void prepare_inputs() const {
    const QuantizedLayout layout(step_.kernels, op_.matrix, 1);
    const bool copies_codes = !op_.reads_slots && op_.matrix.format.coding == Coding::kCodes;
    const auto scratch = step_.thread_scratch<float>(in_.width());
    step_.for_rows(slots_.tokens(), [&](Index token, int thread) {
      const float* x = nullptr;
      for (Index choice = 0; choice < op_.mixture.chosen; ++choice) {
        if (op_.reads_slots || choice == 0) {
          x = in_.row(op_.reads_slots ? slots_.slot(token, choice) : token);
          x = normalized(x, scratch.first + thread * scratch.second);
        }
        const Product& product = product_at(token, choice);
        const Index row = slots_.rank(token, choice);
        if (takes_floats()) {
          std::copy_n(x, in_.width(), const_cast<float*>(product.floats) + row * in_.width());
        } else if (copies_codes && choice > 0) {
          copy_quantized(layout, product_at(token, 0).quantized, slots_.rank(token, 0),
                         product.quantized, row);
        } else {
          step_.kernels.quantize_row(x, op_.matrix, product.quantized, row);
        }
      }
    });
  }

  const float* normalized(const float* x, float* scratch) const {
    if (!op_.norm) return x;
    op_.norm->apply(step_.kernels, x, scratch);
    return scratch;
  }

  const Product& product_at(Index token, Index choice) const {
    return products_[product_of_[slots_.expert(token, choice)]];
  }

  const ExpertLinear& op_;
  const Step& step_;
  const Tensor& in_;
  const Slots slots_;
  const Index panels_, width_;  // Of one expert.
  std::vector<Product> products_;
  std::vector<Index> product_of_;  // By expert.
  std::vector<Block> blocks_;
};

}  // namespace

void Route::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  require(in.width() >= experts, "the router has too few logits");
  Tensor& out = step.tensors[output];
  out.reshape(in.rows(), round_up(2 * chosen, kGroup));
  const auto scratch = step.thread_scratch<float>(experts);
  step.for_rows(in.rows(), [&](Index row, int thread) {
    float *numbers = out.row(row), *weights = numbers + chosen;
    float* scores = scratch.first + thread * scratch.second;
    const float total = sigmoid ? route_by_sigmoid(*this, in.row(row), scores, numbers, weights)
                                : route_by_softmax(*this, in.row(row), numbers, weights);
    for (Index i = 0; i < chosen; ++i) weights[i] = weights[i] / total * scales[Index(numbers[i])];
    std::fill(weights + chosen, out.row(row + 1), 0.0f);
  });
}

void ExpertLinear::run(const Step& step) const { ExpertRun(*this, step).run(); }

// A token's slots are summed in the order of its own choices, whatever else is in the step.
void MixExperts::run(const Step& step) const {
  const Slots slots(mixture, step);
  const Tensor& in = step.tensors.at(input);
  const Tensor* added = residual < 0 ? nullptr : &step.tensors[residual];
  require(in.rows() == slots.count(), "the experts' outputs have a wrong shape");
  require(!added || (added->rows() == slots.tokens() && added->width() == in.width()),
          "the residual has a wrong shape");
  Tensor& out = step.tensors[output];
  out.reshape(slots.tokens(), in.width());
  step.for_rows(out.rows(), [&](Index token, int) {
    const float* sum = added ? added->row(token) : nullptr;
    for (Index choice = 0; choice < mixture.chosen; ++choice) {
      step.kernels.add_scaled_row(sum, in.row(slots.slot(token, choice)),
                                  slots.weight(token, choice), in.width(), out.row(token));
      sum = out.row(token);
    }
  });
}

}  // namespace inferry
