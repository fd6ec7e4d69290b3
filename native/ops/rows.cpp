// Ops that make or move whole rows.
#include <cmath>
#include <functional>

#include "ops/ops.h"

namespace inferry {

void Embed::run(const Step& step) const {
  const Batch& batch = step.batch;
  require(ids < Index(batch.other_ids.size()), "the batch lacks a list of ids");
  const std::vector<int32_t>& tokens = ids < 0 ? batch.tokens : batch.other_ids[ids];
  const Tensor* given = supplied < 0 ? nullptr : &step.tensors[supplied];
  const Index lowest = given && given->width() == matrix.columns ? -given->rows() : 0;
  for (const int32_t token : tokens) {
    require(token >= lowest && token < matrix.panels * kPanel, "a token is outside the vocabulary");
  }
  Tensor& out = step.tensors[output];
  out.reshape(tokens.size(), matrix.columns);
  const Tensor* added = residual < 0 ? nullptr : &step.tensors[residual];
  require(!added || (added->rows() == out.rows() && added->width() == out.width()),
          "the residual has a wrong shape");
  step.for_rows(out.rows(), [&](Index row, int) {
    float* values = out.row(row);
    if (tokens[row] >= 0) {
      step.kernels.read_row(matrix, tokens[row], values);
    } else {
      std::copy_n(given->row(-1 - tokens[row]), out.width(), values);
    }
    if (added) std::transform(values, values + out.width(), added->row(row), values, std::plus());
  });
}

void Normalize::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  require(Index(norm->weight.size()) == in.width(), "the norm's width is not the input's");
  require(in.rows() % group == 0, "the rows do not make whole groups");
  Tensor& out = step.tensors[output];
  out.reshape(in.rows() / group, round_up(group * norm->size, kGroup));
  const auto scratch = step.thread_scratch<float>(in.width());
  step.for_rows(out.rows(), [&](Index row, int thread) {
    float *normed = scratch.first + thread * scratch.second, *end = out.row(row);
    if (group == 1) return norm->apply(step.kernels, in.row(row), end);
    for (Index member = 0; member < group; ++member) {
      norm->apply(step.kernels, in.row(row * group + member), normed);
      end = std::copy_n(normed, norm->size, end);
    }
    std::fill(end, out.row(row + 1), 0.0f);
  });
}

void Hadamard::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  const Index width = signs.size();
  require(in.width() == width, "the rotation's width is not the input's");
  Tensor& out = step.tensors[output];
  out.reshape(in.rows(), width);
  step.for_rows(out.rows(), [&](Index row, int) {
    const float* x = in.row(row);
    float* values = out.row(row);
    if (order.empty()) {
      std::copy_n(x, width, values);
    } else {
      std::transform(order.begin(), order.end(), values, [x](int32_t from) { return x[from]; });
    }
    if (inverse) step.kernels.hadamard_row(values, block, width);
    std::transform(signs.begin(), signs.end(), values, values, std::multiplies());
    if (!inverse) step.kernels.hadamard_row(values, block, width);
  });
}

void Select::run(const Step& step) const {
  const std::vector<int32_t>& rows = step.batch.selected_rows;
  const Tensor& in = step.tensors.at(input);
  for (const int32_t row : rows) require(row >= 0 && row < in.rows(), "no such row to select");
  Tensor& out = step.tensors[output];
  out.reshape(rows.size(), in.width());
  step.for_rows(out.rows(),
                [&](Index row, int) { std::copy_n(in.row(rows[row]), in.width(), out.row(row)); });
}

void RotaryTable::run(const Step& step) const {
  const Index count = frequencies.size();
  Tensor& out = step.tensors[output];
  out.reshape(step.batch.tokens.size(), round_up(2 * count, kGroup));
  for (const Segment& segment : step.batch.segments) {
    step.for_rows(segment.rows, [&](Index index, int) {
      float* row = out.row(segment.first_row + index);
      for (Index i = 0; i < count; ++i) {
        // The angle is rounded to a float, as it was when the model was trained.
        const float angle = static_cast<float>(segment.first_position + index) * frequencies[i];
        row[i] = std::cos(angle) * scale;
        row[count + i] = std::sin(angle) * scale;
      }
      std::fill(row + 2 * count, row + out.width(), 0.0f);
    });
  }
}

}  // namespace inferry
