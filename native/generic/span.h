// What attention over floats and over integers have in common: which positions of a span a row
// sees.
#pragma once

#include "generic/math.h"

namespace inferry::INFERRY_ISA {

INFERRY_INLINE uint8_t* block_at(const PagedHead& head, Index position) {
  return head.base + head.pages[position / kBlockTokens * head.pages_per_block] * head.page_bytes;
}

// One span, as a tile of queries sees it. Its positions are counted from `origin`.
struct SpanView {
  SpanView(const QueryTile& tile, Index span)
      : tile(tile),
        origin(span * kSpan),
        seen(seen_by(tile.tokens - 1)),
        begin(larger(0, first_seen_by(0)) / kBlockTokens * kBlockTokens),
        end(round_up(smaller(kSpan, seen), kBlockTokens)) {}

  Index first_seen_by(Index token) const {
    return tile.first_position + token + 1 - tile.window - origin;
  }
  Index seen_by(Index token) const {
    return smaller(tile.length, tile.first_position + token + 1 + tile.ahead) - origin;
  }

  uint8_t* block(Index at) const { return block_at(tile.head, origin + at); }

  // The block at the same place in the next span, if any row sees it.
  uint8_t* next_block(Index at) const { return at + kSpan < seen ? block(at + kSpan) : nullptr; }

  // Adds any bias by distance to a row's scores, which are `unit` times their natural size.
  INFERRY_INLINE void add_bias(Index token, Index head, float unit, float* scores) const {
    if (!tile.bias) return;
    const float* bias = tile.bias + head * tile.bias_stride + origin - tile.first_position - token;
    for (Index i = begin; i < end; i += kLanes) {
      store(scores + i, multiply_add(load(bias + i), splat(unit), load(scores + i)));
    }
  }

  // Sets the scores that a token may not see to minus infinity, and returns the largest other one.
  INFERRY_INLINE float mask(Index token, float* scores) const {
    const Index high = seen_by(token), low = first_seen_by(token);
    for (Index i = begin; i < smaller(low, end); ++i) scores[i] = -INFINITY;
    for (Index i = larger(high, begin); i < end; ++i) scores[i] = -INFINITY;
    Floats even = splat(kNoScore), odd = even;
    for (Index i = begin; i < end; i += 2 * kLanes) {
      even = maximum(even, load(scores + i));
      odd = maximum(odd, load(scores + i + kLanes));
    }
    return maximum_of(maximum(even, odd));
  }

  const QueryTile& tile;
  const Index origin;
  const Index seen;        // By the last token. It may lie beyond the span.
  const Index begin, end;  // Of the blocks that any row sees.
};

}  // namespace inferry::INFERRY_ISA
