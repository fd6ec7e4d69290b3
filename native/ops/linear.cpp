#include "ops/ops.h"

namespace inferry {
namespace {

// A block of input rows meets every panel in turn, so it should stay in the second-level cache.
constexpr Index kBlockBytes = 384 * 1024;
// With fewer rows than this in a block, fetching the weights again would show.
constexpr Index kFewestBlockRows = 48;

// Normalizes and quantizes each row once, for all the panels.
QuantizedRows quantize(const Linear& op, const Step& step, const Tensor& in) {
  const Index width = in.width(), rows = in.rows();
  // An odd number of lines between rows spreads a tile's rows over the cache's sets.
  const Index code_stride = (divide_up(width, kLine) | 1) * kLine, groups = width / kGroup;
  auto* codes = step.shared.reserve<int8_t>(rows * (code_stride + groups * 8));
  auto* scales = reinterpret_cast<float*>(codes + rows * code_stride);
  auto* starts = reinterpret_cast<int32_t*>(scales + rows * groups);
  const QuantizedRows quantized{codes, scales, starts, code_stride, groups};
  const auto scratch = step.thread_scratch<float>(width);
  step.for_rows(rows, [&](Index row, int thread) {
    const float* x = in.row(row);
    if (op.norm) {
      float* normed = scratch.first + thread * scratch.second;
      op.norm->apply(step.kernels, x, normed);
      x = normed;
    }
    step.kernels.quantize_row(x, width, op.matrix.bits, quantized, row);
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

}  // namespace

void Linear::run(const Step& step) const {
  const Tensor& in = step.tensors.at(input);
  const Index rows = in.rows();
  const Index width = matrix.panels * (activation == Activation::kSiluGate ? kLanes : kPanel);
  require(in.width() == matrix.columns, "the input's width is not the matrix's");
  require(!norm || Index(norm->weight.size()) == in.width(), "the norm's width is not the input's");
  require(bias.empty() || Index(bias.size()) == matrix.panels * kPanel,
          "the bias has a wrong size");
  require(width % kGroup == 0, "a gated matrix needs an even number of panels");
  Tensor& out = step.tensors[output];
  out.reshape(rows, width);

  Product product{matrix, {}, nullptr, nullptr, nullptr, activation, out.row(0), width};
  if (!bias.empty()) product.bias = bias.data();
  if (residual >= 0) {
    const Tensor& added = step.tensors[residual];
    require(added.rows() == rows && added.width() == width, "the residual has a wrong shape");
    product.residual = added.row(0);
  }
  if (rows == 0) return;
  const bool integers = matrix.bits <= 8;
  if (integers) {
    product.quantized = quantize(*this, step, in);
  } else {
    product.floats = normalize(*this, step, in);
  }

  const Index row_bytes = matrix.columns * (integers ? 1 : sizeof(float));
  const Index blocks = divide_up(rows, std::max(kFewestBlockRows, kBlockBytes / row_bytes));
  const auto scratch = step.thread_scratch<uint8_t>(matrix.columns * kPanel);
  step.pool.run(blocks * matrix.panels, [&](Index task, int thread) {
    const Index block = task / matrix.panels;
    const Index first = rows * block / blocks, end = rows * (block + 1) / blocks;
    step.kernels.multiply_panel(product, task % matrix.panels, first, end - first,
                                scratch.first + thread * scratch.second);
  });
}

}  // namespace inferry
