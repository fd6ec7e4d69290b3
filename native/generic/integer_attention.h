// Attention over a cache of 16-bit or 8-bit integers. An instruction multiplies twice as many words
// as floats, and words with a scale for each token are about as fine as float16.
//
// A query and a key are each shorter than sqrt(2^31), so a score is one exact 32-bit sum. A value's
// scale moves into its weight, by adding its logarithm to the score. Weights and values then have
// 12 bits each, and the sum over a span is exact too: 128 * 4,095 * 4,095 < 2^31.
#pragma once

#include "generic/rows.h"
#include "generic/span.h"

namespace inferry::INFERRY_ISA {

constexpr int kLargestWord = 32767, kLargestByte = 127;
constexpr float kLargestWeight = 4095, kLog2OfLargestWeight = 11.9996477f, kLargestValueWord = 4095;
constexpr float kLn2 = 0.693147181f, kLog2OfE = 1.44269504f;

using BlockScales = TokenScales<kBlockTokens>;

template <class Code>
INFERRY_INLINE Code* keys_in(uint8_t* block) {
  return reinterpret_cast<Code*>(block + sizeof(BlockScales));
}

// The largest magnitude becomes the largest code. A row of zeros gets a scale too.
INFERRY_INLINE Scaling scaling_to_codes(const float* x, Index size, float largest_code) {
  constexpr float kSmallest = 1e-9f;
  const float largest = largest_of(x, size), bounded = largest < kSmallest ? kSmallest : largest;
  return {largest_code / bounded, bounded / largest_code};
}

template <class Code>
void store_integers(const PagedHead& head, Index position, const float* key, const float* value) {
  constexpr bool kWords = sizeof(Code) == 2;
  const Index size = head.padded_size, token = position % kBlockTokens;
  const Scaling of_key = kWords ? scaling_to_words(key, size, kLargestWord)
                                : scaling_to_codes(key, size, kLargestByte);
  const Scaling of_value = scaling_to_codes(value, size, kWords ? kLargestValueWord : kLargestByte);

  uint8_t* block = block_at(head, position);
  auto* scales = reinterpret_cast<BlockScales*>(block);
  scales->keys[token] = of_key.scale;
  scales->value_logs[token] = log2f(of_value.scale);
  scales->value_inverses[token] = of_value.factor;

  Code* keys = keys_in<Code>(block) + 2 * token;
  Code* values = keys_in<Code>(block) + size * kBlockTokens + token / 2 * 2 * kPanel + token % 2;
  for (Index d = 0; d < size; d += kLanes) {
    Code lanes[kLanes];
    store(lanes, rounded(load(key + d) * splat(of_key.factor)));
    INFERRY_UNROLL for (Index i = 0; i < kLanes; i += 2) {
      memcpy(keys + (d + i) * kBlockTokens, lanes + i, 2 * sizeof(Code));
    }
    store(lanes, rounded(load(value + d) * splat(of_value.factor)));
    Code* first = values + d / kPanel * kPanel * kBlockTokens + d % kPanel * 2;
    INFERRY_UNROLL for (Index i = 0; i < kLanes; ++i) first[2 * i] = lanes[i];
  }
}

void quantize_queries(const QueryTile& tile) {
  const Index size = tile.head.padded_size;
  for (Index row = 0; row < tile.tokens * tile.heads; ++row) {
    tile.word_scales[row] = quantize_words<kLargestWord>(tile.queries + row * size, size,
                                                         tile.words + row * size, kLanes);
  }
}

// kLargestWeight * 2^x for x <= 0, within 3e-6. It is exactly 0 from -127 down.
INFERRY_INLINE Floats weight_of(Floats x) {
  const Floats bounded = maximum(splat(-127.0f), x);
  const Floats biased = bounded + splat(kFloatBias + 127);
  const Floats fraction = bounded - (biased - splat(kFloatBias + 127));
  Floats series = splat(kLargestWeight * 0.00958285580f);
  series = multiply_add(series, fraction, splat(kLargestWeight * 0.0559064677f));
  series = multiply_add(series, fraction, splat(kLargestWeight * 0.240240988f));
  series = multiply_add(series, fraction, splat(kLargestWeight * 0.693124189f));
  series = multiply_add(series, fraction, splat(kLargestWeight));
  return series * shift_into_exponent(biased);
}

INFERRY_INLINE void gather_scales(const SpanView& span, TokenScales<kSpan>& out) {
  for (Index at = span.begin; at < span.end; at += kBlockTokens) {
    const auto* scales = reinterpret_cast<const BlockScales*>(span.block(at));
    INFERRY_UNROLL for (Index i = 0; i < kBlockTokens; i += kLanes) {
      store(out.keys + at + i, load(scales->keys + i));
      store(out.value_logs + at + i, load(scales->value_logs + i));
      store(out.value_inverses + at + i, load(scales->value_inverses + i));
    }
  }
  // What an earlier sequence left there might not be a number, which no weight of zero would hide.
  for (Index i = span.seen; i < span.end; ++i) out.value_inverses[i] = 0;
}

// Turns the integer scores into integer weights.
inline void weigh(const SpanView& span, const SpanScratch& scratch, const Partial& out) {
  const QueryTile& tile = span.tile;
  const Index begin = span.begin, end = span.end;
  alignas(kLine) TokenScales<kSpan> scales;
  gather_scales(span, scales);

  // Two passes over the rows, so that none waits for its largest score to be found.
  for (Index token = 0, row = 0; token < tile.tokens; ++token) {
    for (Index head = 0; head < tile.heads; ++head, ++row) {
      float* scores = scratch.scores + row * kSpan;
      const Floats query_scale = splat(tile.word_scales[row] * kLog2OfE);
      for (Index i = begin; i < end; i += kLanes) {
        store(scores + i, multiply_add(load(scores + i) * query_scale, load(scales.keys + i),
                                       load(scales.value_logs + i)));
      }
      span.add_bias(token, head, kLog2OfE, scores);
      out.reference[row] = span.mask(token, scores);
    }
  }
  for (Index row = 0; row < tile.tokens * tile.heads; ++row) {
    const float* scores = scratch.scores + row * kSpan;
    int16_t* weights = scratch.weights + row * kSpan;
    const Floats largest = splat(out.reference[row]);
    Floats total = splat(0);
    for (Index i = begin; i < end; i += kLanes) {
      const Floats weight = weight_of(load(scores + i) - largest);
      store(weights + i, weight);
      total = multiply_add(weight, load(scales.value_inverses + i), total);
    }
    out.total[row] = sum_of(total);
    out.reference[row] = (out.reference[row] - kLog2OfLargestWeight) * kLn2;
  }
}

// Any number of rows, a tile at a time. The first tile does the fetching.
template <class Code>
void pair_rows(PairTile<Code> tile, Index rows) {
  for (Index row = 0; row < rows; row += kPairTileRows) {
    with_constant<kPairTileRows>(rows - row, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      row == 0 ? pair_tile<kRows, true>(tile) : pair_tile<kRows, false>(tile);
    });
    tile.input += kPairTileRows * tile.input_stride;
    tile.out += kPairTileRows * tile.out_stride;
  }
}

template <class Code>
void attend_integers(const SpanView& span, const SpanScratch& scratch, const Partial& out) {
  constexpr Index kBlocks = kSpan / kBlockTokens, kPanelCodes = kPanel * kBlockTokens;
  const QueryTile& tile = span.tile;
  const Index rows = tile.tokens * tile.heads, size = tile.head.padded_size;
  const Index blocks = (span.end - span.begin) / kBlockTokens;

  // While it reads a block's keys the core fetches its values, and then the next span's keys.
  const Code* values[kBlocks];
  uintptr_t next_keys[kBlocks];
  for (Index b = 0, at = span.begin; b < blocks; ++b, at += kBlockTokens) {
    const Code* keys = keys_in<Code>(span.block(at));
    values[b] = keys + size * kBlockTokens;
    const auto ahead = reinterpret_cast<uintptr_t>(values[b]);
    pair_rows<Code>({tile.words, size, &keys, &ahead, 1, size / 2, scratch.scores + at, kSpan},
                    rows);
    uint8_t* next = span.next_block(at);
    if (!next) next = span.block(at);  // Which costs nothing to fetch.
    Lookahead{reinterpret_cast<uintptr_t>(next), sizeof(BlockScales) / kLine}.advance();
    next_keys[b] = reinterpret_cast<uintptr_t>(keys_in<Code>(next));
  }
  weigh(span, scratch, out);
  for (Index d = 0; d < size; d += kPanel) {
    pair_rows<Code>({scratch.weights + span.begin, kSpan, values, next_keys, blocks,
                     kBlockTokens / 2, out.values + d, size},
                    rows);
    for (Index b = 0; b < blocks; ++b) {
      values[b] += kPanelCodes;
      next_keys[b] += kPanelCodes * sizeof(Code);
    }
  }
}

}  // namespace inferry::INFERRY_ISA
