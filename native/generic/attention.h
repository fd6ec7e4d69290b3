// Attention over a paged cache, one span of positions at a time.
//
// A row's result depends only on its own query and position: spans start at multiples of kSpan,
// keys that a row may not see get a weight of exactly zero, and spans are merged in order.
#pragma once

#include "generic/float_attention.h"
#include "generic/integer_attention.h"

namespace inferry::INFERRY_ISA {

void store_token(const PagedHead& head, Index position, const float* key, const float* value) {
  if (head.bits == 8) return store_integers<int8_t>(head, position, key, value);
  if (head.bits == 16) return store_integers<int16_t>(head, position, key, value);
  store_floats(head, position, key, value);
}

void attend_span(const QueryTile& tile, Index span, const SpanScratch& scratch,
                 const Partial& out) {
  const SpanView view(tile, span);
  if (tile.head.bits == 8) return attend_integers<int8_t>(view, scratch, out);
  if (tile.head.bits == 16) return attend_integers<int16_t>(view, scratch, out);
  attend_floats(view, scratch.scores, out);
}

// The side with the smaller reference shrinks, and the other is multiplied by exactly 1.
void merge_span(const Partial& span, Index rows, Index stride, const Partial& into) {
  for (Index first = 0; first < rows; first += kLanes) {
    const Floats before = load(into.reference + first), of_span = load(span.reference + first);
    const Floats reference = maximum(before, of_span);
    const Floats keep = exponential(before - reference), add = exponential(of_span - reference);
    store(into.reference + first, reference);
    store(into.total + first,
          multiply_add(load(span.total + first), add, load(into.total + first) * keep));
    float kept[kLanes], added[kLanes];
    store(kept, keep);
    store(added, add);
    for (Index row = first; row < smaller(rows, first + kLanes); ++row) {
      if (span.total[row] == 0) continue;
      const Floats own = splat(kept[row - first]), other = splat(added[row - first]);
      const float* values = span.values + row * stride;
      float* merged = into.values + row * stride;
      for (Index d = 0; d < stride; d += kLanes) {
        store(merged + d, multiply_add(load(values + d), other, load(merged + d) * own));
      }
    }
  }
}

}  // namespace inferry::INFERRY_ISA
