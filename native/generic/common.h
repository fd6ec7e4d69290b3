// Helpers for the kernels of one instruction set. INFERRY_ISA names its namespace.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define INFERRY_INLINE __forceinline
#define INFERRY_NOINLINE __declspec(noinline)
#define INFERRY_UNROLL
#else
#define INFERRY_INLINE inline __attribute__((always_inline))
#define INFERRY_NOINLINE __attribute__((noinline))
#define INFERRY_UNROLL _Pragma("GCC unroll 16")
#endif

namespace inferry::INFERRY_ISA {

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

constexpr Index kSteps = kGroup / 4;
constexpr Index kStepBytes = kPanel * 4;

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

// Asks for a line in the second-level cache. The address need not be valid.
INFERRY_INLINE void prefetch(uintptr_t address) {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
#elif defined(_M_X64)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
#endif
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

// One integer panel against some rows of activations, from `row` on.
struct IntegerTile {
  const uint8_t* codes;
  const Half* scales;
  Index groups;
  const QuantizedRows* input;
  Index row;
  Lookahead ahead;
};

}  // namespace inferry::INFERRY_ISA
