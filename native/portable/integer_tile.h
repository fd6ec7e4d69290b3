// Integer tiles in plain C++.
#pragma once

#include "portable/vector.h"

namespace inferry::portable {

constexpr int kIntegerTileRows = 8;
constexpr int kWordTileRows = 2, kPairTileRows = 8;
constexpr bool widens(Index rows) { return rows >= 1; }  // So that one loop serves every width.

constexpr int arithmetic_of(int, int) { return 8; }

INFERRY_INLINE void look_up_step(const uint8_t* lookup, uint8_t* codes) {
  for (Index i = 0; i < kStepBytes; ++i) codes[i] = lookup[codes[i]];
}

// Each group is first turned into rows of int16, since compilers know a dot product of those.
template <int Steps>
INFERRY_NOINLINE void byte_tile(IntegerTile tile, Index parts_a_run, Index rows, float* out) {
  constexpr int kColumns = 4 * Steps;
  const QuantizedRows input = tile.input;
  for (Index i = 0; i < rows * kPanel; ++i) out[i] = 0;

  int32_t sums[kIntegerTileRows][kPanel];
  for (Index part = 0; part < tile.groups * kSteps / Steps; ++part) {
    const Index run = part / parts_a_run, place = part % parts_a_run;
    if (place == 0 && part % (kSteps / Steps) == 0) tile.ahead.advance();
    uint32_t quads[kPanel][Steps];
    for (int step = 0; step < Steps; ++step) {
      const uint8_t* bytes = tile.codes + (part * Steps + step) * kStepBytes;
      for (int i = 0; i < kPanel; ++i) memcpy(&quads[i][step], bytes + i * 4, 4);
    }
    int16_t weights[kPanel * kColumns];
    for (int i = 0; i < kPanel * kColumns; ++i) weights[i] = reinterpret_cast<uint8_t*>(quads)[i];

    float scales[kPanel];
    for (Index i = run * kPanel; i < (run + 1) * kPanel; ++i) {
      scales[i % kPanel] = tile.scales ? tile.scales[i] : from_half(tile.halves[i]);
    }

    for (Index r = 0; r < rows; ++r) {
      const int8_t* codes = input.codes + place_of(part * Steps, r, kIntegerTileRows);
      const Index at = run * kIntegerTileRows + r;
      int16_t x[kColumns];
      for (int k = 0; k < kColumns; ++k) x[k] = codes[k];
      for (int i = 0; i < kPanel; ++i) {
        int32_t sum = 0;
        for (int k = 0; k < kColumns; ++k) sum += weights[i * kColumns + k] * x[k];
        sums[r][i] = sum + (place ? sums[r][i] : input.starts[at] - kFloatBiasBits);
      }
      if (place + 1 < parts_a_run) continue;
      for (int i = 0; i < kPanel; ++i) {
        out[r * kPanel + i] += static_cast<float>(sums[r][i]) * scales[i] * input.scales[at];
      }
    }
  }
}

template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows>
INFERRY_INLINE void integer_tile(const IntegerTile& tile, float* out) {
  byte_tile<smaller(Steps, kSteps)>(tile, divide_up(Steps, kSteps), Rows, out);
}

// Floats hold these products nearly exactly, and every compiler vectorizes them. Each output is
// one chain in the panels' order, to which a weight of zero adds nothing.
template <int Rows, bool Fetches, class Code>
INFERRY_NOINLINE void pair_tile(const PairTile<Code>& tile) {
  float sums[Rows][kPanel] = {};
  for (Index panel = 0, column = 0; panel < tile.panel_count; ++panel) {
    const Code* codes = tile.panels[panel];
    for (Index pair = 0; pair < tile.pairs; ++pair, column += 2, codes += 2 * kPanel) {
      float firsts[kPanel], seconds[kPanel];
      for (int i = 0; i < kPanel; ++i) {
        firsts[i] = codes[2 * i];
        seconds[i] = codes[2 * i + 1];
      }
      for (int r = 0; r < Rows; ++r) {
        const int16_t* two = tile.input + r * tile.input_stride + column;
        const float first = two[0], second = two[1];
        for (int i = 0; i < kPanel; ++i) sums[r][i] += firsts[i] * first + seconds[i] * second;
      }
    }
  }
  for (int r = 0; r < Rows; ++r) memcpy(tile.out + r * tile.out_stride, sums[r], sizeof(sums[r]));
}

template <int Rows>
INFERRY_NOINLINE void word_tile(const WordTile tile, float* out) {
  int32_t sums[Rows][kPanel] = {};
  for (Index k = 0; k < tile.pieces * kSteps; ++k) {
    const int16_t* weights = tile.weights + k * 2 * kPanel;
    for (int r = 0; r < Rows; ++r) {
      int16_t x[2];
      memcpy(x, tile.input + place_of(k, r, kWordTileRows), 4);
      for (int i = 0; i < kPanel; ++i)
        sums[r][i] += weights[2 * i] * x[0] + weights[2 * i + 1] * x[1];
    }
  }
  for (int i = 0; i < Rows * kPanel; ++i) out[i] = static_cast<float>(sums[i / kPanel][i % kPanel]);
}

// Whatever a compiler makes of a dot product is this set's peak. Returns the number of products.
Index spin_bytes(Index rounds, float* sink) {
  int16_t x[256] = {};
  for (Index round = 0; round < rounds; ++round) {
    int32_t sum = 0;
    for (const int16_t each : x) sum += each * each;
    x[round % 256] = int16_t((sum + round) % 128);
  }
  *sink += x[0];
  return rounds * 256;
}

}  // namespace inferry::portable
