// Loops that do nothing but meet one of the machine's limits.
#pragma once

#include "generic/math.h"

namespace inferry::INFERRY_ISA {

// Reads memory as fast as this core can, for measuring bandwidth. Two streams are a little faster
// than one, and more are slower. `size` is a multiple of 64.
float read_memory(const float* data, Index size) {
  Floats sums[2] = {splat(0), splat(0)};
  for (Index i = 0; i < size / 2; i += kLanes) {
    INFERRY_UNROLL for (int stream = 0; stream < 2; ++stream) {
      const float* at = data + stream * (size / 2) + i;
      prefetch(reinterpret_cast<uintptr_t>(at) + 2048);
      sums[stream] = sums[stream] + load(at);
    }
  }
  return sum_of(sums[0] + sums[1]);
}

// Returns the number of products.
Index spin_floats(Index rounds, float* sink) {
  constexpr int kChains = kFloatTileRows * kFloatTileVectors;
  Floats sums[kChains];
  INFERRY_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(float(i));
  const Floats x = splat(1.0f / float(rounds));
  for (Index round = 0; round < rounds; ++round) {
    INFERRY_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = multiply_add(x, x, sums[i]);
  }
  INFERRY_UNROLL for (int i = 0; i < kChains; ++i)* sink += sum_of(sums[i]);
  return rounds * kChains * kLanes;
}

}  // namespace inferry::INFERRY_ISA
