// Kernels of the layers that keep a state of a fixed size.
#pragma once

#include "generic/math.h"

namespace inferry::INFERRY_ISA {

void convolve_row(const ConvolvedRow& given) {
  const ConvolvedRow row = given;  // A copy, which no store can change.
  const Index newest = row.taps - 1;
  for (Index i = 0; i < row.channels; i += kLanes) {
    Floats sum = load(row.bias + i);
    for (Index tap = 0; tap < newest; ++tap) {
      const Floats weight = load(row.weights + tap * row.weight_stride + i);
      sum = multiply_add(load(row.signals[tap] + i), weight, sum);
    }
    Floats signal = load(row.input + i);
    if (row.input_gate) signal = signal * load(row.input_gate + i);
    store(row.signals[newest] + i, signal);
    sum = multiply_add(signal, load(row.weights + newest * row.weight_stride + i), sum);
    sum = activate(row.activation, sum);
    store(row.out + i, row.output_gate ? sum * load(row.output_gate + i) : sum);
  }
}

// A state's columns do not depend on each other, so a strip of 16 goes through all of a run's
// tokens while it stays in the first-level cache (8 KB, for keys of 128). Two strips at once give
// AVX-512 the four chains of FMAs that it needs.
constexpr int kStrips = kFloatTileVectors;

// One pass over the strips does three things: it adds a token's correction, reads the token's
// output, and reads what the next key recalls. That is four multiplications for a load and a store.
template <bool HasNext>
INFERRY_INLINE void update_strips(const DeltaRun& run, Index token, Index column,
                                  const float* before, Floats (&recalled)[kStrips]) {
  const Index size = run.key_size, at = token * run.value_size + column;
  const float *key = run.keys + token * run.key_stride, *next_key = key + run.key_stride;
  const float* query = run.queries + token * run.key_stride;
  float* after = run.state_after + column * size;
  const Floats decay = splat(run.decays[token]), rate = splat(run.rates[token]);
  Floats corrections[kStrips], outputs[kStrips];
  INFERRY_UNROLL for (int s = 0; s < kStrips; ++s) {
    corrections[s] = (load(run.values + at + s * kLanes) - decay * recalled[s]) * rate;
    outputs[s] = recalled[s] = splat(0);
  }
  for (Index i = 0; i < size; ++i) {
    const Floats k = splat(key[i]), q = splat(query[i]), next = splat(HasNext ? next_key[i] : 0);
    INFERRY_UNROLL for (int s = 0; s < kStrips; ++s) {
      const Index place = (s * size + i) * kLanes;
      const Floats state = multiply_add(k, corrections[s], load(before + place) * decay);
      store(after + place, state);
      outputs[s] = multiply_add(state, q, outputs[s]);
      if (HasNext) recalled[s] = multiply_add(state, next, recalled[s]);
    }
    // The last token's pass fetches the next strips, which in a decode come from memory.
    const float* ahead = run.state_before + (column + kStrips * kLanes) * size;
    if (!HasNext)
      Lookahead{reinterpret_cast<uintptr_t>(ahead + i * kStrips * kLanes), kStrips}.advance();
  }
  INFERRY_UNROLL for (int s = 0; s < kStrips; ++s) store(run.out + at + s * kLanes, outputs[s]);
}

// Token by token, with every sum in one order, so the result does not depend on where runs end.
void delta_rule(const DeltaRun& given) {
  const DeltaRun run = given;
  for (Index column = 0; column < run.value_size; column += kStrips * kLanes) {
    const float* state = run.state_before + column * run.key_size;
    Floats recalled[kStrips];
    INFERRY_UNROLL for (int s = 0; s < kStrips; ++s) recalled[s] = splat(0);
    for (Index i = 0; i < run.key_size; ++i) {
      INFERRY_UNROLL for (int s = 0; s < kStrips; ++s) {
        const Floats row = load(state + (s * run.key_size + i) * kLanes);
        recalled[s] = multiply_add(row, splat(run.keys[i]), recalled[s]);
      }
    }
    for (Index token = 0; token + 1 < run.tokens; ++token) {
      update_strips<true>(run, token, column, state, recalled);
      state = run.state_after + column * run.key_size;
    }
    update_strips<false>(run, run.tokens - 1, column, state, recalled);
  }
}

}  // namespace inferry::INFERRY_ISA
