// Plain ops, which treat every value alike. A new architecture can be built from these first, and
// fused where a profile says so.
#include <functional>

#include "ops/ops.h"

namespace inferry {

void Combine::run(const Step& step) const {
  const Tensor &first = step.tensors.at(left), &second = step.tensors.at(right);
  const bool widths_fit =
      combination == Combination::kScaleRows ? second.width() > 0 : second.width() == first.width();
  require(first.rows() == second.rows() && widths_fit, "the two inputs have different shapes");
  Tensor& out = step.tensors[output];
  out.reshape(first.rows(), first.width());
  step.for_rows(out.rows(), [&](Index row, int) {
    const float *begin = first.row(row), *end = first.row(row + 1);
    if (combination == Combination::kAdd) {
      std::transform(begin, end, second.row(row), out.row(row), std::plus());
    } else if (combination == Combination::kMultiply) {
      std::transform(begin, end, second.row(row), out.row(row), std::multiplies());
    } else {
      step.kernels.add_scaled_row(nullptr, begin, *second.row(row), out.width(), out.row(row));
    }
  });
}

void Activate::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  Tensor& out = step.tensors[output];
  out.reshape(in.rows(), in.width());
  step.for_rows(out.rows(), [&](Index row, int) {
    step.kernels.activate_row(in.row(row), activation, input_scale, output_scale, in.width(),
                              out.row(row));
  });
}

void Slice::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  require(first + size <= in.width(), "the slice is outside its input");
  Tensor& out = step.tensors[output];
  out.reshape(in.rows(), round_up(size, kGroup));
  step.for_rows(out.rows(), [&](Index row, int) {
    float* padding = std::copy_n(in.row(row) + first, size, out.row(row));
    std::fill(padding, out.row(row + 1), 0.0f);
  });
}

}  // namespace inferry
