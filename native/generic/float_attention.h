// Attention over a cache of float32, which is the reference for the narrower ones.
#pragma once

#include "generic/float_tile.h"
#include "generic/span.h"

namespace inferry::INFERRY_ISA {

inline void store_floats(const PagedHead& head, Index position, const float* key,
                         const float* value) {
  const Index token = position % kBlockTokens;
  auto* keys = reinterpret_cast<float*>(block_at(head, position));
  float* values = keys + head.padded_size * kBlockTokens;
  for (Index d = 0; d < head.padded_size; ++d) keys[d * kBlockTokens + token] = key[d];
  for (Index d = 0; d < head.padded_size; d += kPanel) {
    memcpy(values + d * kBlockTokens + token * kPanel, value + d, kPanel * sizeof(float));
  }
}

inline void attend_floats(const SpanView& span, float* scores, const Partial& out) {
  const QueryTile& tile = span.tile;
  const Index rows = tile.tokens * tile.heads, size = tile.head.padded_size;

  // While it reads a block's keys the core fetches its values, and then the next span's keys.
  for (Index at = span.begin; at < span.end; at += kBlockTokens) {
    const auto* keys = reinterpret_cast<const float*>(span.block(at));
    const auto ahead = reinterpret_cast<uintptr_t>(keys + size * kBlockTokens);
    float_rows<float>({tile.queries, size, keys, size, scores + at, kSpan, false, ahead}, rows);
  }
  for (Index row = 0; row < rows; ++row) {
    float* own = scores + row * kSpan;
    span.add_bias(row / tile.heads, row % tile.heads, 1, own);
    const float largest = span.mask(row / tile.heads, own);
    Floats total = splat(0);
    for (Index i = span.begin; i < span.end; i += kLanes) {
      const Floats weight = exponential(load(own + i) - splat(largest));
      store(own + i, weight);
      total = total + weight;
    }
    out.reference[row] = largest;
    out.total[row] = sum_of(total);
  }
  for (Index at = span.begin; at < span.end; at += kBlockTokens) {
    const auto* values = reinterpret_cast<const float*>(span.block(at)) + size * kBlockTokens;
    const auto* next = reinterpret_cast<const float*>(span.next_block(at));
    const Index written = smaller(kBlockTokens, span.seen - at);
    for (Index d = 0; d < size; d += kPanel) {
      const auto ahead = next ? reinterpret_cast<uintptr_t>(next + d * kBlockTokens) : 0;
      float_rows<float>({scores + at, kSpan, values + d * kBlockTokens, written, out.values + d,
                         size, at > span.begin, ahead},
                        rows);
    }
  }
}

}  // namespace inferry::INFERRY_ISA
