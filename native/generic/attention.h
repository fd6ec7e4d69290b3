// Attention over a paged cache, one span of positions at a time.
//
// A row's result depends only on its own query and position: spans start at multiples of kSpan,
// keys that a row may not see get a weight of exactly zero, and spans are merged in order.
#pragma once

#include "generic/float_tile.h"
#include "generic/math.h"

namespace inferry::INFERRY_ISA {

template <class Element>
Element* keys_at(const PagedHead& head, Index position) {
  const Index page = head.pages[position / kBlockTokens * head.pages_per_block];
  return reinterpret_cast<Element*>(head.base + page * head.page_bytes);
}

template <class Element>
Element* values_at(const PagedHead& head, Index position) {
  return keys_at<Element>(head, position) + head.head_size * kBlockTokens;
}

// `key` and `value` are padded with zeros to a multiple of 32.
template <class Element>
void store_token_as(const PagedHead& head, Index position, const float* key, const float* value) {
  const auto representable = [](Floats x) {
    return sizeof(Element) == sizeof(Half) ? clamp(x, -kLargestHalf, kLargestHalf) : x;
  };
  Element* keys = keys_at<Element>(head, position) + position % kBlockTokens;
  Element* values = values_at<Element>(head, position) + position % kBlockTokens * kPanel;
  for (Index d = 0; d < round_up(head.head_size, kPanel); d += kLanes) {
    Element lanes[kLanes];
    store(lanes, representable(load(key + d)));
    for (Index i = 0; i < smaller(kLanes, head.head_size - d); ++i)
      keys[(d + i) * kBlockTokens] = lanes[i];
    store(values + d / kPanel * kBlockTokens * kPanel + d % kPanel, representable(load(value + d)));
  }
}

void store_token(const PagedHead& head, Index position, const float* key, const float* value) {
  head.bits == 16 ? store_token_as<Half>(head, position, key, value)
                  : store_token_as<float>(head, position, key, value);
}

// Turns scores[begin, end) into weights, of which only [low, high) may be other than zero.
inline void weigh(float* scores, Index begin, Index low, Index high, Index end, float& largest,
                  float& total) {
  for (Index i = begin; i < smaller(low, end); ++i) scores[i] = -INFINITY;
  for (Index i = larger(high, begin); i < end; ++i) scores[i] = -INFINITY;
  Floats top = splat(-1e30f);
  for (Index i = begin; i < end; i += kLanes) top = maximum(top, load(scores + i));
  largest = maximum_of(top);
  Floats sum = splat(0);
  for (Index i = begin; i < end; i += kLanes) {
    const Floats weight = exponential(load(scores + i) - splat(largest));
    store(scores + i, weight);
    sum = sum + weight;
  }
  total = sum_of(sum);
}

template <class Element>
void attend_span_as(const QueryTile& tile, Index span, float* scores, const Partial& out) {
  const PagedHead& head = tile.head;
  const Index rows = tile.tokens * tile.heads, size = head.head_size;
  const Index stride = round_up(size, kPanel), origin = span * kSpan;
  const auto seen_by = [&](Index token) {
    return (tile.length ? tile.length : tile.first_position + token + 1) - origin;
  };
  const Index seen = seen_by(tile.tokens - 1);
  // The pages that any row sees, counted from the span's first position.
  const Index begin = larger(0, seen_by(0) - tile.window) / kBlockTokens * kBlockTokens;
  const Index end = smaller(kSpan, seen);

  // While it reads a page's keys the core fetches its values, and then the next span's keys.
  for (Index at = begin; at < end; at += kBlockTokens) {
    const Element* keys = keys_at<Element>(head, origin + at);
    const auto ahead = reinterpret_cast<uintptr_t>(values_at<Element>(head, origin + at));
    float_rows<Element>({tile.queries, size, keys, size, scores + at, kSpan, false, ahead}, rows);
  }
  for (Index row = 0; row < rows; ++row) {
    const Index high = seen_by(row / tile.heads);
    weigh(scores + row * kSpan, begin, high - tile.window, high, round_up(end, kBlockTokens),
          out.maximum[row], out.total[row]);
  }
  for (Index at = begin; at < end; at += kBlockTokens) {
    const Element* values = values_at<Element>(head, origin + at);
    const Element* next = at + kSpan < seen ? keys_at<Element>(head, origin + at + kSpan) : nullptr;
    for (Index d = 0; d < stride; d += kPanel) {
      const auto ahead = next ? reinterpret_cast<uintptr_t>(next + d * kBlockTokens) : 0;
      float_rows<Element>(
          {scores + at, kSpan, values + d * kBlockTokens, smaller(kBlockTokens, end - at),
           out.values + d, stride, at > begin, ahead},
          rows);
    }
  }
}

// `scores` is scratch for [rows][kSpan]. Some row of the tile must see a position of the span.
void attend_span(const QueryTile& tile, Index span, float* scores, const Partial& out) {
  tile.head.bits == 16 ? attend_span_as<Half>(tile, span, scores, out)
                       : attend_span_as<float>(tile, span, scores, out);
}

void merge_span(const Partial& span, Index rows, Index stride, const Partial& into) {
  for (Index row = 0; row < rows; ++row) {
    if (span.total[row] == 0) continue;
    const float* values = span.values + row * stride;
    float* merged = into.values + row * stride;
    if (into.total[row] == 0) {
      memcpy(merged, values, stride * sizeof(float));
      into.maximum[row] = span.maximum[row];
      into.total[row] = span.total[row];
      continue;
    }
    // The side with the smaller maximum shrinks.
    const float gap = span.maximum[row] - into.maximum[row];
    const float shrink = first_lane(exponential(splat(-fabsf(gap))));
    const float kept = gap > 0 ? shrink : 1, added = gap > 0 ? 1 : shrink;
    for (Index d = 0; d < stride; d += kLanes) {
      store(merged + d,
            multiply_add(load(values + d), splat(added), load(merged + d) * splat(kept)));
    }
    into.total[row] = into.total[row] * kept + span.total[row] * added;
    if (gap > 0) into.maximum[row] = span.maximum[row];
  }
}

}  // namespace inferry::INFERRY_ISA
