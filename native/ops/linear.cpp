#include "matrix.h"
#include "ops/ops.h"

namespace inferry {
namespace {

// A block of input rows meets every panel in turn, so it should stay in the second-level cache.
constexpr Index kBlockBytes = 384 * 1024;
// With fewer rows than this in a block, fetching the weights again would show.
constexpr Index kFewestBlockRows = 48;

Index input_bytes(const Matrix& matrix) {
  const Coding coding = matrix.format.coding;
  return matrix.columns * (coding == Coding::kCodes ? 1 : coding == Coding::kWords ? 2 : 4);
}

// Normalizes and quantizes each row once, for all the panels.
QuantizedRows quantize(const Linear& op, const Matrix& matrix, const Step& step, const Tensor& in) {
  const Index rows = in.rows(), runs = matrix.columns / matrix.run;
  const bool words = matrix.format.coding == Coding::kWords;
  const Index room = words ? step.kernels.word_tile_rows : step.kernels.code_tile_rows;
  const Index tiles = divide_up(rows, room), places = tiles * room;
  constexpr Index kRunBytes = 2 * sizeof(float) + sizeof(int32_t);  // A scale, a sum and a start.
  auto* codes = step.shared.reserve<int8_t>(places * (input_bytes(matrix) + runs * kRunBytes));
  auto* scales = reinterpret_cast<float*>(codes + places * input_bytes(matrix));
  auto* starts = reinterpret_cast<int32_t*>(scales + places * runs);
  // Tiles are of one height: with room for 6, 8 rows are 4 and 4.
  const QuantizedRows quantized{codes, scales, starts, scales + 2 * places * runs,
                                divide_up(rows, tiles)};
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
  const double products = double(rows) * matrix.panels * kPanel * matrix.columns;
  const Coding coding = matrix.format.coding;
  step.cost->bytes += sizes_of(matrix).data + sizes_of(matrix).scales;
  // An instruction takes half as many words as bytes.
  (coding == Coding::kFloats ? step.cost->float_products : step.cost->byte_products) +=
      coding == Coding::kWords ? 2 * products : products;
  Index blocks = divide_up(rows, std::max(kFewestBlockRows, kBlockBytes / input_bytes(matrix)));
  // Then each thread keeps the same rows from op to op, and none cross between cores.
  const Index threads = step.pool.active();
  if (rows >= threads * kFewestBlockRows) blocks = round_up(blocks, threads);
  const Index height = std::max<Index>(1, product.quantized.height),
              tiles = divide_up(rows, height);
  const auto scratch = step.thread_scratch<uint8_t>(matrix.columns * kScratchPerColumn);
  step.pool.expect(blocks == 1 ? *step.upcoming : Upcoming{});
  step.pool.run(blocks * matrix.panels, [&](Index task, int thread) {
    uint8_t* own = scratch.first + thread * scratch.second;
    if (blocks == 1) return step.kernels.multiply_panel(product, task, 0, rows, own);
    const Index block = task / matrix.panels;
    const Index first = tiles * block / blocks * height;
    const Index end = std::min(rows, tiles * (block + 1) / blocks * height);
    step.kernels.multiply_panel(product, task % matrix.panels, first, end - first, own);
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
    product.out = within(output);
    product.out_stride = width;
    multiply(*this, product, step, in);
    done += part.panels;
  }
}

}  // namespace inferry
