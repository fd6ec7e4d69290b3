// One panel of a matrix product: cuts the rows into tiles, and finishes each tile's outputs.
#pragma once

#include "generic/float_tile.h"
#include "generic/math.h"
#include "generic/scales.h"

namespace inferry::INFERRY_ISA {

// A tile's outputs lie a row apart, which no hardware prefetcher follows.
INFERRY_INLINE void prefetch_outputs(const Product& product, Index panel, Index first_row,
                                     Index rows) {
  for (Index row = first_row; row < first_row + rows; ++row) {
    const Index at = row * product.out_stride + panel * (product.gated ? kLanes : kPanel);
    for (Index lane = 0; lane < (product.gated ? kLanes : kPanel); lane += kLanes) {
      prefetch(reinterpret_cast<uintptr_t>(product.out + at + lane));
      if (product.residual) prefetch(reinterpret_cast<uintptr_t>(product.residual + at + lane));
    }
  }
}

// Bias, activation and residual for sums[rows][32].
inline void finish_tile(const Product product, Index panel, Index first_row, Index rows,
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
      put(at, activate(product.activation, low) * activate(product.up_activation, high));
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
  const auto next = reinterpret_cast<uintptr_t>(weights + matrix.columns * kPanel);
  alignas(kLine) float sums[kWordTileRows * kPanel];
  const int8_t* words = input.codes + first_row / input.height * kWordTileRows * matrix.columns * 2;
#ifdef INFERRY_PAIRED_WORDS
  const PairedPanel paired(weights, matrix.columns, rows);
#endif
  for (Index row = first_row, end = first_row + rows; row < end;
       words += kWordTileRows * matrix.columns * 2) {
    const Index count = smaller(input.height, end - row);
    const WordTile tile{weights, words, matrix.columns / kLanes, row + count == end ? next : 0};
    prefetch_outputs(product, panel, row, count);
    with_constant<kWordTileRows>(count, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
#ifdef INFERRY_PAIRED_WORDS
      if (paired.pays) return paired.multiply<kRows>(tile, input.starts + row, sums);
#endif
      word_tile<kRows>(tile, sums);
    });
    for (Index r = 0; r < count; ++r) {
      INFERRY_UNROLL for (Index lane = 0; lane < kPanel; lane += kLanes) {
        float* sum = sums + r * kPanel + lane;
        store(sum, load(sum) * load(scales + lane) * splat(input.scales[row + r]));
      }
    }
    finish_tile(product, panel, row, count, sums);
    row += count;
  }
}

// Gives every step bytes of its own.
template <int Bits, int CodeBits>
INFERRY_NOINLINE void widen(const Matrix& matrix, const uint8_t* __restrict packed,
                            uint8_t* __restrict out) {
  for (Index group = 0; group < matrix.columns / kGroup; ++group, packed += Bits * kStepBytes) {
    INFERRY_UNROLL for (int step = 0; step < kSteps; ++step, out += kStepBytes) {
      for (Index i = 0; i < kStepBytes; ++i) out[i] = code_at(packed, Bits, step, i);
      if (CodeBits != Bits) look_up_step(matrix.lookup, out);
    }
  }
}

// Bits is the codes' width in memory. If CodeBits differs, they are looked up to that width.
template <int Bits, int Steps, int CodeBits = Bits, bool ByBlocks = false>
void multiply_codes(const Product& product, Index panel, Index first_row, Index rows,
                    uint8_t* scratch) {
  const Matrix& matrix = product.matrix;
  const QuantizedRows& input = product.quantized;
  const Index groups = matrix.columns / kGroup, runs = matrix.columns / (4 * Steps);
  const Index groups_a_run = divide_up(Steps, kSteps), rounds = groups / groups_a_run;
  const Index round_lines = groups_a_run * Bits * kStepBytes / kLine;
  const Index panel_bytes = rounds * round_lines * kLine;
  const uint8_t* codes = matrix.data + panel * panel_bytes;

  float *scales = reinterpret_cast<float*>(scratch), *offsets = scales + runs * kPanel;
  // Expanding would halt a lone tile's stream, so it takes plain scales as they are.
  const Format& format = matrix.format;
  const Index tiles = rows <= input.height ? 1 : divide_up(rows, input.height);
  const bool as_stored = tiles == 1 && format.number == Number::kFloat16 && matrix.zero_point &&
                         format.block == matrix.run && !format.offsets && !format.sub_block;
  if (!as_stored && !ByBlocks) {
    expand<true>(matrix, panel, 0, matrix.columns / format.block, scales, offsets);
  }
  auto* bytes = reinterpret_cast<uint8_t*>(offsets + runs * kPanel);
  const bool widened = Bits < 8 && widens(rows);
  if (widened) widen<Bits, CodeBits>(matrix, codes, bytes);

  // Several tiles share the fetching of the next panel, which then costs none of them a wait.
  const uintptr_t next = reinterpret_cast<uintptr_t>(codes) + panel_bytes;
  const Index share = tiles > 1 ? divide_up(round_lines, tiles) : 0;
  const Index first_tile = first_row ? first_row / input.height : 0;

  if (ByBlocks && tiles > 1) {  // Expanding would have asked for the next panel's scales.
    const Index size = matrix.columns / format.block * matrix.block_bytes;
    const uintptr_t next_scales = reinterpret_cast<uintptr_t>(matrix.scales) + (panel + 1) * size;
    Lookahead{next_scales, divide_up(size, kLine)}.advance();
  }

  alignas(kLine) float sums[kIntegerTileRows * kPanel];
  for (Index t = 0, row = first_row; t < tiles; ++t) {
    const Index count = smaller(input.height, first_row + rows - row);
    const Index fetched = smaller(t * share, round_lines), at = (first_tile + t) * kIntegerTileRows;
    const IntegerTile tile{widened ? bytes : codes,
                           as_stored ? nullptr : scales,
                           reinterpret_cast<const Half*>(matrix.scales) + panel * runs * kPanel,
                           groups,
                           {input.codes + at * matrix.columns, input.scales + at * runs,
                            input.starts + at * runs, input.sums + row * runs},
                           {next + fetched * rounds * kLine, smaller(share, round_lines - fetched)},
                           matrix.lookup};
    if (tiles > 1) prefetch_outputs(product, panel, row, count);
    with_constant<kIntegerTileRows>(count, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value, kArithmetic = arithmetic_of(Bits, CodeBits);
      constexpr bool kLooksUp = CodeBits != Bits;
      if constexpr (ByBlocks) {
        widened ? block_tile<8, false, CodeBits, Steps, kRows>(matrix, panel, tile, sums)
                : block_tile<Bits, kLooksUp, CodeBits, Steps, kRows>(matrix, panel, tile, sums);
      } else {
        widened ? integer_tile<8, false, kArithmetic, Steps, kRows>(tile, sums)
                : integer_tile<Bits, kLooksUp, kArithmetic, Steps, kRows>(tile, sums);
      }
    });
    if (format.offsets && !ByBlocks) {
      float_rows<float>({input.sums + row * runs, runs, offsets, runs, sums, kPanel, true, 0},
                        count);
    }
    finish_tile(product, panel, row, count, sums);
    row += count;
  }
}

using MultiplyCodes = void (*)(const Product&, Index, Index, Index, uint8_t*);

// Codes of these widths may have multipliers. A run has four columns for each step.
template <bool ByBlocks>
MultiplyCodes multiplier_for_3_to_6_bits(const Matrix& matrix) {
  const Index bits = matrix.format.bits;
  if (matrix.format.has_levels) {
    if (bits == 3) return multiply_codes<3, 4, 8, ByBlocks>;
    if (matrix.code_bits == 5) return multiply_codes<4, 8, 5, ByBlocks>;
    return multiply_codes<4, 8, 8, ByBlocks>;
  }
  if (bits == 3) return multiply_codes<3, 4, 3, ByBlocks>;
  if (bits == 4) return multiply_codes<4, 8, 4, ByBlocks>;
  if (bits == 5) return multiply_codes<5, 8, 5, ByBlocks>;
  return multiply_codes<6, 4, 6, ByBlocks>;
}

// The bindings allow no other widths and lengths.
inline MultiplyCodes multiplier_for_codes(const Matrix& matrix) {
  const Index run = matrix.run;
  switch (matrix.format.bits) {
    case 1:
      if (run == 32) return multiply_codes<1, 8>;
      if (run == 64) return multiply_codes<1, 16>;
      return multiply_codes<1, 32>;
    case 2:
      if (run == 16) return multiply_codes<2, 4>;
      if (run == 32) return multiply_codes<2, 8>;
      if (run == 64) return multiply_codes<2, 16>;
      return multiply_codes<2, 32>;
    case 8:
      return multiply_codes<8, 8>;
    default:
#ifdef INFERRY_WHOLE_BLOCKS
      if (sums_whole_blocks(matrix)) return multiplier_for_3_to_6_bits<true>(matrix);
#endif
      return multiplier_for_3_to_6_bits<false>(matrix);
  }
}

void multiply_panel(const Product& product, Index panel, Index first_row, Index rows,
                    uint8_t* scratch) {
  const Format& format = product.matrix.format;
  if (format.coding == Coding::kWords) return multiply_words(product, panel, first_row, rows);
  if (format.coding == Coding::kFloats) {
    const auto multiply = format.number == Number::kFloat16    ? multiply_floats<Half>
                          : format.number == Number::kBfloat16 ? multiply_floats<Bfloat16>
                                                               : multiply_floats<float>;
    return multiply(product, panel, first_row, rows);
  }
  multiplier_for_codes(product.matrix)(product, panel, first_row, rows, scratch);
}

}  // namespace inferry::INFERRY_ISA
