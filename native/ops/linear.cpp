#include "ops/ops.h"
#include "ops/products.h"

namespace inferry {
namespace {

// Normalizes and quantizes each row once, for all the panels.
QuantizedRows quantize(const Linear& op, const Matrix& matrix, const Step& step, const Tensor& in) {
  const Index rows = in.rows();
  const QuantizedLayout layout(step.kernels, matrix, rows);
  const QuantizedRows quantized = layout.at(step.shared.reserve<int8_t>(layout.bytes()));
  const auto scratch = step.thread_scratch<float>(in.width());
  step.for_rows(rows, [&](Index row, int thread) {
    const float* x = in.row(row);
    if (op.norm) {
      float* normed = scratch.first + thread * scratch.second;
      op.norm->apply(step.kernels, x, normed);
      x = normed;
    }
    step.kernels.quantize_row(x, matrix, quantized, row);
  });
  return quantized;
}

const float* normalize(const Linear& op, const Step& step, const Tensor& in) {
  if (!op.norm) return in.row(0);
  float* normed = step.shared.reserve<float>(in.rows() * in.width());
  step.for_rows(in.rows(), [&](Index row, int) {
    op.norm->apply(step.kernels, in.row(row), normed + row * in.width());
  });
  return normed;
}

void multiply(const Linear& op, Product product, const Step& step, const Tensor& in) {
  const Matrix& matrix = product.matrix;
  if (matrix.format.coding == Coding::kFloats) {
    product.floats = normalize(op, step, in);
  } else {
    product.quantized = quantize(op, matrix, step, in);
  }
  const Index rows = in.rows();
  count_product(step, matrix, rows);
  Index blocks = blocks_for(matrix, rows);
  // Then each thread keeps the same rows from op to op, and none cross between cores.
  const Index threads = step.pool.active();
  if (rows >= threads * kFewestBlockRows) blocks = round_up(blocks, threads);
  const auto scratch = step.thread_scratch<uint8_t>(matrix.columns * kScratchPerColumn);
  step.pool.expect(blocks == 1 ? *step.upcoming : Upcoming{});
  step.pool.run(blocks * matrix.panels, [&](Index task, int thread) {
    uint8_t* own = scratch.first + thread * scratch.second;
    if (blocks == 1) return step.kernels.multiply_panel(product, task, 0, rows, own);
    const RowRange block = block_of(product, rows, task / matrix.panels, blocks);
    step.kernels.multiply_panel(product, task % matrix.panels, block.first, block.count, own);
  });
}

}  // namespace

Upcoming Linear::weights() const {
  const MatrixSizes sizes = sizes_of(parts[0]);
  return {{{reinterpret_cast<uintptr_t>(parts[0].data), sizes.data},
           {reinterpret_cast<uintptr_t>(parts[0].scales), sizes.scales}}};
}

void Linear::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  Index panels = 0;
  for (const Matrix& part : parts) {
    require(in.width() == part.columns, "the input's width is not the matrix's");
    panels += part.panels;
  }
  const Index rows = in.rows(), panel_width = gated ? kLanes : kPanel, width = panels * panel_width;
  require(!norm || Index(norm->weight.size()) == in.width(), "the norm's width is not the input's");
  require(bias.empty() || Index(bias.size()) == panels * kPanel, "the bias has a wrong size");
  require(width % kGroup == 0, "a gated matrix needs an even number of panels");
  Tensor& out = step.tensors[output];
  out.reshape(rows, width);
  for (const Index other : {factor, residual}) {
    require(
        other < 0 || (step.tensors[other].rows() == rows && step.tensors[other].width() == width),
        "the factor or the residual has a wrong shape");
  }
  if (rows == 0) return;

  Index done = 0;
  for (const Matrix& part : parts) {
    const auto within = [&](Index tensor) {
      return tensor < 0 ? nullptr : step.tensors[tensor].row(0) + done * panel_width;
    };
    Product product{part};
    product.bias = bias.empty() ? nullptr : bias.data() + done * kPanel;
    product.factor = within(factor);
    product.residual = within(residual);
    product.activation = activation;
    product.gated = gated;
    product.up_activation = up_activation;
    product.out = within(output);
    product.out_stride = width;
    multiply(*this, product, step, in);
    done += part.panels;
  }
}

}  // namespace inferry
