// One panel of a matrix product: cuts the rows into tiles, and finishes each tile's outputs.
#pragma once

#include "generic/float_tile.h"
#include "generic/math.h"

namespace inferry::INFERRY_ISA {

// A lone tile is bound by memory, and fetches this far ahead of itself.
constexpr Index kStreamAhead = 4096;

// Bias, activation and residual for sums[rows][32].
inline void finish_tile(const Product& product, Index panel, Index first_row, Index rows,
                        const float* sums) {
  const bool gated = product.activation == Activation::kSiluGate;
  for (Index r = 0; r < rows; ++r) {
    Floats low = load(sums + r * kPanel), high = load(sums + r * kPanel + kLanes);
    if (product.bias) {
      low = low + load(product.bias + panel * kPanel);
      high = high + load(product.bias + panel * kPanel + kLanes);
    }
    const Index at = (first_row + r) * product.out_stride + panel * (gated ? kLanes : kPanel);
    const auto put = [&](Index index, Floats value) {
      store(product.out + index, product.residual ? load(product.residual + index) + value : value);
    };
    if (product.activation == Activation::kGeluTanh) low = gelu_tanh(low), high = gelu_tanh(high);
    if (gated) {
      put(at, silu(low) * high);
    } else {
      put(at, low);
      put(at + kLanes, high);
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

// Gives every step bytes of its own.
template <int Bits>
void widen(const uint8_t* __restrict packed, Index groups, uint8_t* __restrict out) {
  constexpr int kShared = 8 / Bits;
  for (Index part = 0; part < groups * Bits; ++part, packed += kStepBytes) {
    for (int step = 0; step < kShared; ++step, out += kStepBytes) {
      for (Index i = 0; i < kStepBytes; ++i) out[i] = packed[i] >> step * Bits & ((1 << Bits) - 1);
    }
  }
}

template <int Bits>
void multiply_integers(const Product& product, Index panel, Index first_row, Index rows,
                       uint8_t* scratch) {
  constexpr Index kGroupLines = Bits * kStepBytes / kLine;
  const Index groups = product.matrix.columns / kGroup;
  const Index panel_bytes = groups * kGroupLines * kLine;
  const uint8_t* codes = product.matrix.data + panel * panel_bytes;
  const bool widened = Bits < 8 && rows >= kWidenFromRows;
  if (widened) widen<Bits>(codes, groups, scratch);

  // Several tiles share the fetching of the next panel, which then costs none of them a wait.
  const Index tiles = divide_up(rows, kIntegerTileRows);
  const uintptr_t next =
      reinterpret_cast<uintptr_t>(codes) + (tiles > 1 ? panel_bytes : kStreamAhead);
  const Index share = divide_up(kGroupLines, tiles);

  alignas(kLine) float sums[kIntegerTileRows * kPanel];
  for (Index t = 0, row = first_row; t < tiles; ++t) {
    const Index count = divide_up(first_row + rows - row, tiles - t);  // 8 rows are 4 + 4.
    const Index fetched = smaller(t * share, kGroupLines);
    const IntegerTile tile{
        widened ? scratch : codes,
        product.matrix.scales + panel * groups * kPanel,
        groups,
        &product.quantized,
        row,
        {next + fetched * groups * kLine, smaller(share, kGroupLines - fetched)}};
    with_constant<kIntegerTileRows>(count, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
      widened ? integer_tile<8, Bits, kRows>(tile, sums)
              : integer_tile<Bits, Bits, kRows>(tile, sums);
    });
    finish_tile(product, panel, row, count, sums);
    row += count;
  }
}

void multiply_panel(const Product& product, Index panel, Index first_row, Index rows,
                    uint8_t* scratch) {
  switch (product.matrix.bits) {
    case 4:
      return multiply_integers<4>(product, panel, first_row, rows, scratch);
    case 8:
      return multiply_integers<8>(product, panel, first_row, rows, scratch);
    case 16:
      return multiply_floats<Half>(product, panel, first_row, rows);
    default:
      return multiply_floats<float>(product, panel, first_row, rows);
  }
}

}  // namespace inferry::INFERRY_ISA
