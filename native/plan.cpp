#include "plan.h"

#include <chrono>
#include <utility>

namespace inferry {

void Plan::add(std::string label, std::initializer_list<Index> used, std::unique_ptr<Op> op) {
  const Index output = *used.begin();
  require(exists(output), "no such output tensor");
  for (auto input = used.begin() + 1; input != used.end(); ++input) {
    require(*input == -1 || exists(*input), "no such input tensor");
    require(*input != output, "an op cannot write one of its inputs");
  }
  // The last ops look forward to the next run.
  const Upcoming weights = op->weights();
  for (Index before = size(); weights[0].bytes && before-- > 0;) {
    entries_[before].upcoming = weights;
    if (entries_[before].op->weights()[0].bytes) break;
  }
  const Upcoming first = entries_.empty() ? weights : entries_[0].upcoming;
  entries_.push_back({std::move(op), &costs_[std::move(label)], first});
}

void Plan::run(Pool& pool, const Batch& batch, const std::vector<Binding>& bindings, Index first,
               Index end) {
  require(0 <= first && first <= end && end <= size(), "no such ops");
  for (Tensor& tensor : tensors_) tensor.unbind();
  for (const Binding& binding : bindings) {
    require(exists(binding.tensor), "no such tensor to bind");
    tensors_[binding.tensor].bind(binding.data, binding.rows, binding.width);
  }
  Step step{kernels_, pool, batch, tensors_, shared_, per_thread_, pages_, nullptr, nullptr};
  auto start = std::chrono::steady_clock::now();
  for (Index index = first; index < end; ++index) {
    Entry& entry = entries_[index];
    step.cost = entry.cost, step.upcoming = &entry.upcoming;
    entry.op->run(step);
    const auto now = std::chrono::steady_clock::now();
    entry.cost->seconds += std::chrono::duration<double>(now - std::exchange(start, now)).count();
  }
}

void Plan::trim() {
  for (Tensor& tensor : tensors_) tensor = Tensor();
  shared_ = Scratch();
  per_thread_ = Scratch();
  pages_ = Scratch();
}

std::map<std::string, Cost> Plan::take_profile() {
  std::map<std::string, Cost> profile;
  for (auto& [label, cost] : costs_) profile[label] = std::exchange(cost, {});
  return profile;
}

}  // namespace inferry
