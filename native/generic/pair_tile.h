// Rows of 16-bit words times panels of the cache: the inner loop of attention's scores, and of its
// sum over values. The sums are exact integers, so they do not depend on the tile. An instruction
// set supplies `Ints`, and kDotSums: how many of them fit its registers.
#pragma once

#include "generic/common.h"

namespace inferry::INFERRY_ISA {

constexpr Index kPiecePairs = 16;  // A panel's depth is a multiple of this.

template <int Rows, bool Fetches, class Code>
INFERRY_NOINLINE void pair_tile(const PairTile<Code>& tile) {
  constexpr int kVectors = 2 * Rows <= kDotSums ? 2 : 1;
  constexpr Index kBytesRead = kVectors * kLanes * 2 * sizeof(Code);  // For each pair.
  for (Index lane = 0; lane < kPanel; lane += kVectors * kLanes) {
    Ints sums[Rows][kVectors];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = splat_int(0);
    }
    const int16_t* rows[Rows];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = tile.input + r * tile.input_stride;
    for (Index panel = 0, column = 0; panel < tile.panel_count; ++panel) {
      const Code* codes = tile.panels[panel] + 2 * lane;
      uintptr_t ahead = Fetches ? tile.ahead[panel] + lane * 2 * sizeof(Code) * tile.pairs : 0;
      for (Index done = 0; done < tile.pairs; done += kPiecePairs) {
        INFERRY_UNROLL for (int pair = 0; pair < kPiecePairs; ++pair) {
          if constexpr (Fetches) {
            for (Index at = round_up(pair * kBytesRead, kLine); at < (pair + 1) * kBytesRead;
                 at += kLine) {
              prefetch(ahead + at);
            }
          }
          Ints weights[kVectors];
          INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) {
            weights[v] = load_pairs(codes + 2 * (pair * kPanel + v * kLanes));
          }
          INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
            const auto* two = reinterpret_cast<const int8_t*>(rows[r] + column + 2 * pair);
            const Ints x = splat_int(four_bytes(two));
            INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) {
              sums[r][v] = dot_words(sums[r][v], weights[v], x);
            }
          }
        }
        codes += kPiecePairs * kPanel * 2;
        column += kPiecePairs * 2;
        ahead += kPiecePairs * kBytesRead;
      }
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(tile.out + r * tile.out_stride + lane + v * kLanes, to_floats(sums[r][v]));
      }
    }
  }
}

}  // namespace inferry::INFERRY_ISA
