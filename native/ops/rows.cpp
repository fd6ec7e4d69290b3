// Ops that make or move whole rows.
#include <cmath>
#include <functional>

#include "ops/ops.h"

namespace inferry {

void Embed::run(const Step& step) const {
  const Batch& batch = step.batch;
  require(ids < Index(batch.other_ids.size()), "the batch lacks a list of ids");
  const std::vector<int32_t>& tokens = ids < 0 ? batch.tokens : batch.other_ids[ids];
  for (const int32_t token : tokens) {
    require((token >= 0 || has_gaps) && token < matrix.panels * kPanel,
            "a token is outside the vocabulary");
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
      std::fill_n(values, out.width(), 0.0f);
    }
    if (added) std::transform(values, values + out.width(), added->row(row), values, std::plus());
  });
}

void AddSupplied::run(const Step& step) const {
  const std::vector<int32_t>& tokens = step.batch.tokens;
  const Tensor &in = step.tensors.at(input), &given = step.tensors.at(supplied);
  const Index width = in.width(), lowest = given.width() >= (part + 1) * width ? -given.rows() : 0;
  require(in.rows() == Index(tokens.size()), "the input must have a row for each token");
  for (const int32_t token : tokens) require(token >= lowest, "a token has no supplied row");
  Tensor& out = step.tensors[output];
  out.reshape(in.rows(), width);
  step.for_rows(out.rows(), [&](Index row, int) {
    if (tokens[row] >= 0) {
      std::copy_n(in.row(row), width, out.row(row));
    } else {
      const float* added = given.row(-1 - tokens[row]) + part * width;
      std::transform(in.row(row), in.row(row + 1), added, out.row(row), std::plus());
    }
  });
}

void Normalize::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  require(round_up(size, kGroup) == in.width(), "the rows' width is not the input's");
  require(in.rows() % group == 0, "the rows do not make whole groups");
  Tensor& out = step.tensors[output];
  out.reshape(in.rows() / group, round_up(group * size, kGroup));
  const auto scratch = step.thread_scratch<float>(in.width());
  step.for_rows(out.rows(), [&](Index row, int thread) {
    float *normed = scratch.first + thread * scratch.second, *end = out.row(row);
    if (norm && group == 1) return norm->apply(step.kernels, in.row(row), end);
    for (Index member = 0; member < group; ++member) {
      const float* values = in.row(row * group + member);
      if (norm) norm->apply(step.kernels, values, normed);
      end = std::copy_n(norm ? normed : values, size, end);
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
  const Batch& batch = step.batch;
  const Index count = frequencies.size();
  const bool has_axes = !axes.empty() && !batch.other_ids.empty();
  for (const int32_t axis : axes) {
    require(!has_axes || (axis < Index(batch.other_ids.size()) &&
                          batch.other_ids[axis].size() == batch.tokens.size()),
            "the batch lacks the positions on an axis");
  }
  Tensor& out = step.tensors[output];
  out.reshape(batch.tokens.size(), round_up(2 * count, kGroup));
  for (const Segment& segment : batch.segments) {
    step.for_rows(segment.rows, [&](Index index, int) {
      float* row = out.row(segment.first_row + index);
      for (Index i = 0; i < count; ++i) {
        const Index position = has_axes ? batch.other_ids[axes[i]][segment.first_row + index]
                                        : segment.first_position + index;
        // The angle is rounded to a float, as it was when the model was trained.
        const float angle = static_cast<float>(position) * frequencies[i];
        row[i] = std::cos(angle) * scale;
        row[count + i] = std::sin(angle) * scale;
      }
      std::fill(row + 2 * count, row + out.width(), 0.0f);
    });
  }
}

}  // namespace inferry
