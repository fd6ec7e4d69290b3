// Rows of floats times one float panel: the inner loop of float weights, of attention scores, and
// of attention's sum over values. Each output is one chain of FMAs in column order, so it does not
// depend on the tile that computed it.
#pragma once

#include "generic/common.h"

namespace inferry::INFERRY_ISA {

template <class Weight>
struct FloatTile {
  const float* input;
  Index input_stride;
  const Weight* panel;  // [depth][32]
  Index depth;
  float* out;
  Index out_stride;
  bool accumulate;
  uintptr_t ahead;  // Memory to fetch meanwhile, as large as the panel; or 0.
};

template <int Rows, int Vectors, class Weight>
INFERRY_NOINLINE void float_tile(const FloatTile<Weight> tile) {
  for (Index first = 0; first < kPanel; first += Vectors * kLanes) {
    Floats sums[Rows][Vectors];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        const float* out = tile.out + r * tile.out_stride + first + v * kLanes;
        sums[r][v] = tile.accumulate ? load(out) : splat(0);
      }
    }
    const bool fetch = tile.ahead && first == 0;
    for (Index k = 0; k < tile.depth; ++k) {
      constexpr Index kBytes = kPanel * sizeof(Weight);
      if (fetch) Lookahead{tile.ahead + k * kBytes, kBytes / kLine}.advance();
      Floats weights[Vectors];
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        weights[v] = load(tile.panel + k * kPanel + first + v * kLanes);
      }
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x = splat(tile.input[r * tile.input_stride + k]);
        INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = multiply_add(x, weights[v], sums[r][v]);
        }
      }
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(tile.out + r * tile.out_stride + first + v * kLanes, sums[r][v]);
      }
    }
  }
}

// Any number of rows, a tile at a time.
template <class Weight>
void float_rows(FloatTile<Weight> tile, Index rows) {
  for (; rows > 0; rows -= kFloatTileRows) {
    with_constant<kFloatTileRows>(rows, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      // A few rows leave registers for the panel's whole width, and need its extra chains.
      constexpr int kVectors = 3 * kRows <= kFloatTileRows ? 2 : kFloatTileVectors;
      float_tile<kRows, kVectors>(tile);
    });
    tile.input += kFloatTileRows * tile.input_stride;
    tile.out += kFloatTileRows * tile.out_stride;
    tile.ahead = 0;
  }
}

}  // namespace inferry::INFERRY_ISA
