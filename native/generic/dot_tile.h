// Integer tiles for instruction sets that add four byte products to each 32-bit lane at once.
// Such a set supplies `Ints`, which is 16 of those lanes, and kDotSums: how many fit its registers.
#pragma once

#include "generic/pair_tile.h"

namespace inferry::INFERRY_ISA {

// Nothing saturates, so all widened codes share a tile; unless the product is signed on both sides,
// where codes of 8 bits must lose their zero point first.
constexpr int arithmetic_of(int, int bits) { return kSignedWeights && bits < 8 ? 7 : 8; }

INFERRY_INLINE void look_up_step(const uint8_t* lookup, uint8_t* codes) {
  INFERRY_UNROLL for (Index i = 0; i < kStepBytes; i += 4 * kLanes) {
    store_ints(codes + i, look_up(lookup, load_ints(codes + i)));
  }
}

template <int Bits, bool LooksUp, int CodeBits>
INFERRY_INLINE Ints unpack(const uint8_t* group, int step, const uint8_t* lookup) {
  const auto part = [&](Plane plane) {
    const Ints bytes = load_ints(group + plane.offset);
    return Bits == 8 ? bytes : shift_bytes(bytes, plane.shift) & splat_int(plane.mask * 0x01010101);
  };
  Ints codes = part(low_plane(Bits, step));
  if (Bits != low_bits(Bits)) codes = codes ^ part(high_plane(Bits, step));
  if (LooksUp) codes = look_up(lookup, codes);
  return kSignedWeights && CodeBits == 8 ? codes ^ splat_int(int32_t(0x80808080)) : codes;
}

// A step's share of fetching the codes ahead; in bursts it is a tenth slower. Narrow codes have so
// much work a line that every line must be near. For bytes, a hint at every other line is faster.
template <int Bits>
INFERRY_INLINE void stream_codes(const uint8_t* run, int step) {
  constexpr Index kBytes = Bits * kStepBytes / kSteps, kStride = Bits == 8 ? 2 * kLine : kLine;
  const uintptr_t ahead =
      reinterpret_cast<uintptr_t>(run) + (Bits == 8 ? kStreamAhead : kNearAhead);
  for (Index at = round_up(step * kBytes, kStride); at < (step + 1) * kBytes; at += kStride) {
    prefetch<Bits == 8 ? 2 : 1>(ahead + at);
  }
}

// Adds one run of Vectors * 16 weight rows to `totals`. It begins at step `first` of its group.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows, int Vectors>
INFERRY_INLINE void add_run(const IntegerTile& tile, Index lane, int first, float* totals) {
  const QuantizedRows& input = tile.input;
  Ints sums[Rows][Vectors];
  INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
    const bool centred = kSignedWeights && CodeBits == 8;
    const Ints start = splat_int(centred ? kFloatBiasBits : input.starts[r]);
    INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = start;
  }
  // A loop here would have GCC spill the sums.
  INFERRY_UNROLL for (int step = first; step < first + Steps; ++step) {
    const uint8_t* group = tile.codes + step / kSteps * Bits * kStepBytes + lane * 4;
    if (!lane) stream_codes<Bits>(tile.codes, step);
    Ints weights[Vectors];
    INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
      weights[v] =
          unpack<Bits, LooksUp, CodeBits>(group + v * kLanes * 4, step % kSteps, tile.lookup);
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints x = splat_int(four_bytes(input.codes + place_of(step, r, kIntegerTileRows)));
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = dot_bytes(sums[r][v], weights[v], x);
      }
    }
  }
  INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats scale =
        tile.scales ? load(tile.scales + lane + v * kLanes) : load(tile.halves + lane + v * kLanes);
    const Floats unbias = scale * splat(-kFloatBias);
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      float* total = totals + r * kPanel + lane + v * kLanes;
      const Floats scaled = multiply_add(as_floats(sums[r][v]), scale, unbias);
      store(total, multiply_add(scaled, splat(input.scales[r]), load(total)));
    }
  }
}

// Bits is the width in memory, and a run has Steps steps.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows>
INFERRY_NOINLINE void integer_tile(IntegerTile tile, float* out) {
  constexpr int kVectors = 2 * Rows <= kDotSums ? 2 : 1, kGroups = divide_up(Steps, kSteps);
  constexpr bool kRoomForTotals = 4 * Rows <= kDotSums;
  uint8_t lookup[kMostLevels];  // A copy, which no store can change.
  if (LooksUp) tile.lookup = static_cast<uint8_t*>(memcpy(lookup, tile.lookup, sizeof(lookup)));
  float held[Rows * kPanel], *totals = kRoomForTotals ? held : out;
  INFERRY_UNROLL for (int i = 0; i < Rows * kPanel; i += kLanes) store(totals + i, splat(0));
  for (Index done = 0; done < tile.groups; done += kGroups) {
    tile.ahead.advance();
    INFERRY_UNROLL for (int first = 0; first < kSteps; first += Steps) {
      for (Index lane = 0; lane < kPanel; lane += kVectors * kLanes) {
        add_run<Bits, LooksUp, CodeBits, Steps, Rows, kVectors>(tile, lane, first, totals);
      }
      tile.next_run(kIntegerTileRows);
      if (!kRoomForTotals) keep_in_memory();
    }
    tile.codes += kGroups * Bits * kStepBytes;
    tile.input.codes += kGroups * kGroup * kIntegerTileRows;
  }
  INFERRY_UNROLL for (int i = 0; i < kRoomForTotals * Rows * kPanel; i += kLanes)
      store(out + i, load(held + i));
}

template <int Rows>
INFERRY_NOINLINE void word_tile(const WordTile tile, float* out) {
  constexpr int kVectors = 2 * Rows <= kDotSums ? 2 : 1;
  for (Index lane = 0; lane < kPanel; lane += kVectors * kLanes) {
    Ints sums[Rows][kVectors];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = splat_int(0);
    }
    for (Index piece = 0; piece < tile.pieces; ++piece) {
      const int8_t* input = tile.input + piece * kWordTileRows * kGroup;
      for (Index k = piece * kSteps; k < (piece + 1) * kSteps; ++k, input += 4) {
        if (tile.ahead && !lane) Lookahead{tile.ahead + k * 2 * kLine, 2}.advance();
        Ints weights[kVectors];
        INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) {
          weights[v] = load_ints(tile.weights + 2 * (k * kPanel + lane + v * kLanes));
        }
        INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints x = splat_int(four_bytes(input + r * kGroup));
          INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = dot_words(sums[r][v], weights[v], x);
          }
        }
      }
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      INFERRY_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + r * kPanel + lane + v * kLanes, to_floats(sums[r][v]));
      }
    }
  }
}

// Byte products as fast as the instruction goes, for measuring the peak. Returns their number.
Index spin_bytes(Index rounds, float* sink) {
  Ints sums[kDotSums];
  INFERRY_UNROLL for (int i = 0; i < kDotSums; ++i) sums[i] = splat_int(i);
  const Ints x = splat_int(int32_t(rounds));
  for (Index round = 0; round < rounds; ++round) {
    INFERRY_UNROLL for (int i = 0; i < kDotSums; ++i) sums[i] = dot_bytes(sums[i], x, x);
  }
  INFERRY_UNROLL for (int i = 0; i < kDotSums; ++i)* sink += sum_of(to_floats(sums[i]));
  return rounds * kDotSums * kLanes * 4;
}

}  // namespace inferry::INFERRY_ISA
