// Helpers for the kernels of one instruction set. INFERRY_ISA names its namespace.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"
#include "prefetch.h"

#if defined(_MSC_VER) && !defined(__clang__)
#define INFERRY_INLINE __forceinline
#define INFERRY_NOINLINE __declspec(noinline)
#define INFERRY_UNROLL
#else
#define INFERRY_INLINE inline __attribute__((always_inline))
#define INFERRY_NOINLINE __attribute__((noinline))
#define INFERRY_UNROLL _Pragma("GCC unroll 32")
#endif

namespace inferry::INFERRY_ISA {

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

constexpr Index kSteps = kGroup / 4;
constexpr Index kStepBytes = kPanel * 4;
// A lone tile is bound by memory, and fetches this far ahead of itself: into the second-level
// cache, or into the first.
constexpr Index kStreamAhead = 4096, kNearAhead = 2560;

template <class To, class From>
INFERRY_INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

INFERRY_INLINE int32_t four_bytes(const int8_t* bytes) {
  int32_t result;
  memcpy(&result, bytes, sizeof(result));
  return result;
}

// Stops a compiler from holding an array in registers, which it would then spill.
INFERRY_INLINE void keep_in_memory() {
#ifdef __GNUC__
  asm volatile("" ::: "memory");
#endif
}

// The same for an array that is local, so that the compiler knows of nothing that could change it.
template <class Array>
INFERRY_INLINE void hold_in_memory(Array& array) {
#ifdef __GNUC__
  asm volatile("" : "+m"(array));
#endif
}

// Makes a compiler address memory from this pointer, and not from two registers or a spilled one.
template <class T>
INFERRY_INLINE T* in_register(T* pointer) {
#ifdef __GNUC__
  asm volatile("" : "+r"(pointer));
#endif
  return pointer;
}

// Memory that a later tile will read. A tile asks for `lines` of it in each round of its loop, so
// that memory is fetched while it computes.
struct Lookahead {
  uintptr_t address;
  Index lines;

  INFERRY_INLINE void advance() {
    for (Index line = 0; line < lines; ++line, address += kLine) prefetch(address);
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<count>) for a count from 1 to Most, so that each tile has its own code.
template <int Most, class Body>
INFERRY_INLINE void with_constant(Index count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Where a code's bits lie. See Format.
constexpr int low_bits(int bits) { return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits; }

// Some of a step's bits: they are (bytes[offset] >> shift) & mask, where a negative shift goes
// left.
struct Plane {
  int offset, shift, mask;
};

constexpr Plane plane_of(int width, int first_byte, int first_bit, int step) {
  const int shared = 8 / width;
  return {first_byte + step / shared * int(kStepBytes), step % shared * width - first_bit,
          ((1 << width) - 1) << first_bit};
}
constexpr Plane low_plane(int bits, int step) {
  return plane_of(low_bits(bits), 0, bits == 1, step);
}
constexpr Plane high_plane(int bits, int step) {
  const int low = low_bits(bits);
  return plane_of(bits > low ? bits - low : 1, low * kStepBytes, low, step);
}

// Byte `at` of one step of a group.
INFERRY_INLINE uint8_t code_at(const uint8_t* group, int bits, int step, Index at) {
  const auto part = [&](Plane plane) {
    const uint8_t byte = group[plane.offset + at];
    return uint8_t(plane.shift < 0 ? byte << -plane.shift : byte >> plane.shift) & plane.mask;
  };
  const int low = part(low_plane(bits, step));
  return uint8_t(bits == low_bits(bits) ? low : low | part(high_plane(bits, step)));
}

// Where a step's four bytes of one row lie, in a tile of activations with room for so many rows.
constexpr Index place_of(size_t step, Index row, Index room) {
  return (step / kSteps * room + row) * kGroup + step % kSteps * 4;
}

// One panel of codes against one tile of activations.
struct IntegerTile {
  const uint8_t* codes;
  const float* scales;  // [run][32]; or null, for
  const Half* halves;   // the stored ones, which need no expanding.
  Index groups;
  QuantizedRows input;  // From the tile on.
  Lookahead ahead;
  const uint8_t* lookup;  // The matrix's.

  // Moves on to the next run, given the rows that a tile has room for.
  INFERRY_INLINE void next_run(Index room) {
    if (scales) {
      scales += kPanel;
    } else {
      halves += kPanel;
      prefetch<1>(reinterpret_cast<uintptr_t>(halves) + kNearAhead / 4);
    }
    input.scales += room;
    input.starts += room;
  }
};

// Only an instruction set that defines INFERRY_WHOLE_BLOCKS has this kind of tile.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows>
void block_tile(Matrix matrix, Index panel, IntegerTile tile, float* out);

// One panel of words against one tile of them.
struct WordTile {
  const int16_t* weights;
  const int8_t* input;
  Index pieces;     // Of eight pairs of words.
  uintptr_t ahead;  // Memory to fetch meanwhile, as large as the panel; or 0.
};

// Rows of words against panels of the cache. `Code` is int16_t, or int8_t, which is widened as it
// is loaded.
template <class Code>
struct PairTile {
  const int16_t* input;  // A row runs through all the panels.
  Index input_stride;
  const Code* const* panels;  // Each is [pair][32][2].
  const uintptr_t* ahead;     // For each panel, as much memory to fetch meanwhile.
  Index panel_count, pairs;
  float* out;  // [row][32]
  Index out_stride;
};

}  // namespace inferry::INFERRY_ISA
