// One panel of a matrix product: cuts the rows into tiles, and finishes each tile's outputs.
#pragma once

#include "generic/float_tile.h"
#include "generic/math.h"
#include "generic/scales.h"

namespace inferry::INFERRY_ISA {

// A lone tile is bound by memory, and fetches this far ahead of itself.
constexpr Index kStreamAhead = 4096;

INFERRY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kRelu:
      return maximum(splat(0), x);
    case Activation::kTanh:
      return hyperbolic_tangent(x);
    case Activation::kReluSquared:
      return maximum(splat(0), x) * x;
    case Activation::kSilu:
      return silu(x);
    default:
      return x;
  }
}

// Bias, activation and residual for sums[rows][32].
inline void finish_tile(const Product& product, Index panel, Index first_row, Index rows,
                        const float* sums) {
  const bool gated = product.gated;
  for (Index r = 0; r < rows; ++r) {
    Floats low = load(sums + r * kPanel), high = load(sums + r * kPanel + kLanes);
    if (product.bias) {
      low = low + load(product.bias + panel * kPanel);
      high = high + load(product.bias + panel * kPanel + kLanes);
    }
    const Index at = (first_row + r) * product.out_stride + panel * (gated ? kLanes : kPanel);
    const auto put = [&](Index index, Floats value) {
      if (product.factor) value = value * load(product.factor + index);
      store(product.out + index, product.residual ? load(product.residual + index) + value : value);
    };
    if (gated) {
      put(at, activate(product.activation, low) * high);
    } else {
      put(at, activate(product.activation, low));
      put(at + kLanes, activate(product.activation, high));
    }
  }
}

template <class Weight>
void multiply_floats(const Product& product, Index panel, Index first_row, Index rows) {
  const Index columns = product.matrix.columns;
  const auto* weights = reinterpret_cast<const Weight*>(product.matrix.data);
  weights += panel * columns * kPanel;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) + kStreamAhead;
  alignas(kLine) float sums[kFloatTileRows * kPanel];
  for (Index row = first_row; row < first_row + rows; row += kFloatTileRows, ahead = 0) {
    const Index count = smaller(kFloatTileRows, first_row + rows - row);
    const float* input = product.floats + row * columns;
    float_rows<Weight>({input, columns, weights, columns, sums, kPanel, false, ahead}, count);
    finish_tile(product, panel, row, count, sums);
  }
}

void multiply_words(const Product& product, Index panel, Index first_row, Index rows) {
  const Matrix& matrix = product.matrix;
  const QuantizedRows& input = product.quantized;
  const auto* weights =
      reinterpret_cast<const int16_t*>(matrix.data) + panel * matrix.columns * kPanel;
  const auto* scales = reinterpret_cast<const float*>(matrix.scales) + panel * kPanel;
  const Index tiles = divide_up(rows, kWordTileRows);
  alignas(kLine) float sums[kWordTileRows * kPanel];
  for (Index t = 0, row = first_row; t < tiles; ++t) {
    const Index count = divide_up(first_row + rows - row, tiles - t);
    const auto next = reinterpret_cast<uintptr_t>(weights + matrix.columns * kPanel);
    const WordTile tile{weights, input.codes + row * input.code_stride, input.code_stride,
                        matrix.columns / 2, t + 1 == tiles ? next : 0};
    with_constant<kWordTileRows>(
        count, [&](auto constant) { word_tile<decltype(constant)::value>(tile, sums); });
    for (Index i = 0; i < count * kPanel; i += kLanes) {
      store(sums + i,
            load(sums + i) * load(scales + i % kPanel) * splat(input.scales[row + i / kPanel]));
    }
    finish_tile(product, panel, row, count, sums);
    row += count;
  }
}

// Gives every step bytes of its own.
template <int Bits>
INFERRY_NOINLINE void widen(const uint8_t* __restrict packed, Index groups,
                            uint8_t* __restrict out) {
  for (Index group = 0; group < groups; ++group, packed += Bits * kStepBytes) {
    INFERRY_UNROLL for (int step = 0; step < kSteps; ++step, out += kStepBytes) {
      for (Index i = 0; i < kStepBytes; ++i) out[i] = code_at(packed, Bits, step, i);
    }
  }
}

template <int Bits, int Steps>
void multiply_codes(const Product& product, Index panel, Index first_row, Index rows,
                    uint8_t* scratch) {
  const Matrix& matrix = product.matrix;
  const QuantizedRows& input = product.quantized;
  const Index groups = matrix.columns / kGroup, runs = matrix.columns / matrix.run;
  const Index groups_a_run = divide_up(matrix.run, kGroup), rounds = groups / groups_a_run;
  const Index round_lines = groups_a_run * Bits * kStepBytes / kLine;
  const Index panel_bytes = rounds * round_lines * kLine;
  const uint8_t* codes = matrix.data + panel * panel_bytes;

  float *scales = reinterpret_cast<float*>(scratch), *offsets = scales + runs * kPanel;
  expand<true>(matrix, panel, 0, matrix.columns / matrix.format.block, scales, offsets);
  auto* bytes = reinterpret_cast<uint8_t*>(offsets + runs * kPanel);
  const bool widened = Bits < 8 && rows >= kWidenFromRows;
  if (widened) widen<Bits>(codes, groups, bytes);

  // Several tiles share the fetching of the next panel, which then costs none of them a wait.
  const Index tiles = divide_up(rows, kIntegerTileRows);
  const uintptr_t next =
      reinterpret_cast<uintptr_t>(codes) + (tiles > 1 ? panel_bytes : kStreamAhead);
  const Index share = divide_up(round_lines, tiles);

  alignas(kLine) float sums[kIntegerTileRows * kPanel];
  for (Index t = 0, row = first_row; t < tiles; ++t) {
    const Index count = divide_up(first_row + rows - row, tiles - t);  // 8 rows are 4 + 4.
    const Index fetched = smaller(t * share, round_lines), at = row * runs;
    const IntegerTile tile{
        widened ? bytes : codes,
        scales,
        groups,
        groups_a_run,
        {input.codes + row * input.code_stride, input.scales + at, input.starts + at, nullptr,
         input.code_stride, runs},
        {next + fetched * rounds * kLine, smaller(share, round_lines - fetched)}};
    with_constant<kIntegerTileRows>(count, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value, kArithmetic = arithmetic_of(Bits);
      widened ? integer_tile<8, kArithmetic, Steps, kRows>(tile, sums)
              : integer_tile<Bits, kArithmetic, Steps, kRows>(tile, sums);
    });
    if (matrix.format.offsets) {
      float_rows<float>({input.sums + at, runs, offsets, runs, sums, kPanel, true, 0}, count);
    }
    finish_tile(product, panel, row, count, sums);
    row += count;
  }
}

void multiply_panel(const Product& product, Index panel, Index first_row, Index rows,
                    uint8_t* scratch) {
  const Format& format = product.matrix.format;
  if (format.coding == Coding::kWords) return multiply_words(product, panel, first_row, rows);
  if (format.coding == Coding::kFloats) {
    const auto multiply = format.number == Number::kFloat16   ? multiply_floats<Half>
                          : format.number == Number::kBrain16 ? multiply_floats<Brain>
                                                              : multiply_floats<float>;
    return multiply(product, panel, first_row, rows);
  }
  // By bits, for runs of whole groups and of half groups. The bindings allow no others.
  constexpr int kHalf = kSteps / 2;
  using Multiply = void (*)(const Product&, Index, Index, Index, uint8_t*);
  static constexpr Multiply kWhole[] = {nullptr,
                                        multiply_codes<1, kSteps>,
                                        multiply_codes<2, kSteps>,
                                        nullptr,
                                        multiply_codes<4, kSteps>,
                                        multiply_codes<5, kSteps>,
                                        nullptr,
                                        nullptr,
                                        multiply_codes<8, kSteps>};
  static constexpr Multiply kHalves[] = {
      nullptr, nullptr, multiply_codes<2, kHalf>, multiply_codes<3, kHalf>,
      nullptr, nullptr, multiply_codes<6, kHalf>};
  (product.matrix.run < kGroup ? kHalves : kWhole)[format.bits](product, panel, first_row, rows,
                                                                scratch);
}

}  // namespace inferry::INFERRY_ISA
