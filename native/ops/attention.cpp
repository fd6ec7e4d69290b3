#include <cmath>
#include <numeric>
#include <utility>

#include "ops/ops.h"
#include "prefetch.h"

namespace inferry {
namespace {

// Rows that share one visit to each page. Their queries, scores and sums fit the first-level cache.
constexpr Index kTileRows = 24;
// With fewer tiles than this for each thread, as in a decode, many spans become tasks of their own.
constexpr Index kTilesPerThread = 8;

// A segment, with its pages for this layer.
struct PagedSegment {
  Index first_row, rows, first_position;
  const int32_t* pages;  // That of block i is pages[i * pages_per_block].
  Index length;          // The positions that have keys.
};

// Consecutive tokens of one sequence, for one key-value head.
struct Tile {
  const PagedSegment* segment;
  Index kv_head, offset, tokens;

  Index first_row() const { return segment->first_row + offset; }
  Index first_position() const { return segment->first_position + offset; }
};

class AttentionRun {
 public:
  AttentionRun(const Attention& op, const Step& step)
      : op_(op),
        step_(step),
        in_(step.tensors.at(op.input)),
        rotary_(op.rotary < 0 ? nullptr : &step.tensors[op.rotary]),
        out_(step.tensors[op.output]),
        group_(op.heads / op.kv_heads),
        stride_(round_up(op.head_size, kPanel)) {}

  void run() {
    const Batch& batch = step_.batch;
    const Index rows = op_.selected ? batch.selected_rows.size() : batch.tokens.size();
    const Index size = op_.head_size;
    const Index input_heads = op_.shares_cache ? op_.heads : first_value_head() + op_.kv_heads;
    require(in_.rows() == rows && in_.width() >= input_heads * size,
            "attention's input has a wrong shape");
    require(!rotary_ || (rotary_->rows() == rows && rotary_->width() >= op_.rotated),
            "the rotary table has a wrong shape");
    op_.cache ? find_pages() : make_pages();
    if (op_.selected) keep_selected_rows();

    const std::vector<Tile> tiles = cut(std::max<Index>(1, kTileRows / group_));
    for (const Tile& tile : tiles) tile_rows_ = std::max(tile_rows_, tile.tokens * group_);
    scratch_ = step_.thread_scratch<float>(work_size());
    if (!op_.shares_cache) store_all();
    if (op_.stores_only) return;

    out_.reshape(rows, round_up(op_.heads * size, kGroup));
    count_cost();
    const auto is_long = [&](const Tile& tile) { return end_span(tile) - first_span(tile) > 2; };
    const Index threads = step_.pool.active();
    if (threads > 1 && Index(tiles.size()) < kTilesPerThread * threads &&
        std::any_of(tiles.begin(), tiles.end(), is_long)) {
      attend_by_span(tiles);
    } else {
      step_.pool.run(tiles.size(), [&](Index task, int thread) { attend(tiles[task], thread); });
    }
  }

 private:
  // One thread's scratch.
  struct Work {
    float *key, *value, *queries, *word_scales;
    int16_t* words;
    SpanScratch scratch;
    Partial span, merged;
  };

  // How many positions after its own a token sees.
  Index ahead() const { return op_.causal ? 0 : op_.window - 1; }

  Index first_key_head() const { return op_.stores_only ? 0 : op_.heads; }

  Index first_value_head() const {
    return first_key_head() + (op_.keys_as_values ? 0 : op_.kv_heads);
  }

  void count_cost() const {
    for (const PagedSegment& segment : segments_) {
      const double end = segment.length, window = op_.window;
      const double seen = op_.causal ? std::min(window, end - (segment.rows - 1) / 2.0)
                                     : std::min(window + ahead(), end);
      const double products = 2 * seen * segment.rows * op_.heads * op_.head_size;
      if (op_.cache_bits == 32) {
        step_.cost->float_products += products;
      } else {  // An instruction takes half as many words as bytes.
        step_.cost->byte_products += 2 * products;
      }
      step_.cost->bytes += std::min(window, end) * op_.kv_heads * head_bytes() / kBlockTokens;
    }
  }

  void find_pages() {
    cache_ = *op_.cache;
    for (const Segment& segment : step_.batch.segments) {
      const Index oldest_seen = std::max<Index>(0, segment.first_position + 1 - op_.window);
      const Index end = segment.first_position + segment.rows;
      step_.batch.require_blocks(cache_, segment, oldest_seen / kBlockTokens,
                                 divide_up(end, kBlockTokens));
      const int32_t* pages = segment.tables[cache_.group].pages.data() + cache_.page_in_block;
      segments_.push_back({segment.first_row, segment.rows, segment.first_position, pages, end});
    }
  }

  // Each run of neighbours among a sequence's selected rows becomes a segment.
  void keep_selected_rows() {
    const std::vector<PagedSegment> whole = std::exchange(segments_, {});
    const std::vector<int32_t>& selected = step_.batch.selected_rows;
    for (Index index = 0; index < Index(selected.size()); ++index) {
      const Index row = selected[index];
      const auto owner = std::partition_point(whole.begin(), whole.end(), [&](const auto& segment) {
        return segment.first_row + segment.rows <= row;
      });
      require(row >= 0 && owner != whole.end(), "no such row to select");
      if (index > 0 && row == selected[index - 1] + 1 && row > owner->first_row) {
        ++segments_.back().rows;
        ++segments_.back().length;
      } else {
        const Index position = owner->first_position + row - owner->first_row;
        segments_.push_back({index, 1, position, owner->pages, position + 1});
      }
    }
  }

  // The same lengths give the same pages, so that an op can read what an earlier one has stored.
  void make_pages() {
    const Index whole_length = step_.batch.whole_length;
    for (const Segment& segment : step_.batch.segments) {
      const Index length = whole_length ? whole_length : segment.rows;
      require(!op_.bias_reach || length <= op_.bias_reach,
              "a text is longer than its bias by distance reaches");
      const Index first_position = whole_length ? segment.first_position : 0;
      segments_.push_back({segment.first_row, segment.rows, first_position, nullptr, length});
      cache_.pool_pages += divide_up(length, kBlockTokens);
    }
    cache_.pages_per_block = 1;
    cache_.page_bytes = op_.kv_heads * head_bytes() + Attention::kOwnPagePadding;
    cache_.base = step_.pages.reserve<uint8_t>(cache_.pool_pages * cache_.page_bytes);
    own_pages_.resize(cache_.pool_pages);
    std::iota(own_pages_.begin(), own_pages_.end(), 0);
    const int32_t* next = own_pages_.data();
    for (PagedSegment& segment : segments_) {
      segment.pages = next;
      next += divide_up(segment.length, kBlockTokens);
    }
  }

  Index head_bytes() const { return Attention::head_bytes(op_.head_size, op_.cache_bits); }

  Index padded_rows() const { return round_up(tile_rows_, kLanes); }

  Index partial_size() const { return tile_rows_ * stride_ + 2 * padded_rows(); }

  Partial partial_at(float* memory) const {
    float* reference = memory + tile_rows_ * stride_;
    return {memory, reference, reference + padded_rows()};
  }

  // In floats, each of which has room for two words.
  Index work_size() const {
    const Index row_size = (stride_ + kSpan) * 3 / 2;
    return 2 * stride_ + padded_rows() + tile_rows_ * row_size + 2 * partial_size();
  }

  Work work_of(int thread) const {
    float* next = scratch_.first + thread * scratch_.second;
    const auto floats = [&](Index count) { return std::exchange(next, next + count); };
    const auto words = [&](Index count) { return reinterpret_cast<int16_t*>(floats(count / 2)); };
    return {floats(stride_),
            floats(stride_),
            floats(tile_rows_ * stride_),
            floats(padded_rows()),
            words(tile_rows_ * stride_),
            {floats(tile_rows_ * kSpan), words(tile_rows_ * kSpan)},
            partial_at(floats(partial_size())),
            partial_at(floats(partial_size()))};
  }

  // Tiles end at multiples of `tokens`, so that no two threads write into one page.
  std::vector<Tile> cut(Index tokens) const {
    std::vector<Tile> tiles;
    for (const PagedSegment& segment : segments_) {
      for (Index kv_head = 0; kv_head < op_.kv_heads; ++kv_head) {
        for (Index offset = 0; offset < segment.rows; offset += tiles.back().tokens) {
          const Index room = tokens - (segment.first_position + offset) % tokens;
          tiles.push_back({&segment, kv_head, offset, std::min(room, segment.rows - offset)});
        }
      }
    }
    return tiles;
  }

  PagedHead head_of(const Tile& tile) const {
    return {cache_.base + tile.kv_head * head_bytes(),
            tile.segment->pages,
            cache_.pages_per_block,
            cache_.page_bytes,
            stride_,
            op_.cache_bits};
  }

  Index first_span(const Tile& tile) const {
    return std::max<Index>(0, tile.first_position() + 1 - op_.window) / kSpan;
  }
  Index end_span(const Tile& tile) const {
    const Index end = tile.first_position() + tile.tokens + ahead();
    return divide_up(std::min(end, tile.segment->length), kSpan);
  }

  // A tile's heads lie a whole row apart, where no hardware prefetcher looks.
  void prefetch_heads(const Tile& tile, Index index, Index count) const {
    for (Index row = tile.first_row(); row < tile.first_row() + tile.tokens; ++row) {
      const auto start = reinterpret_cast<uintptr_t>(in_.row(row) + index * op_.head_size);
      for (Index at = 0; at < count * op_.head_size * 4; at += kLine) prefetch<1>(start + at);
    }
  }

  // Copies the input's `index`th head, padded with zeros.
  void read_head(Index row, Index index, float* out) const {
    std::copy_n(in_.row(row) + index * op_.head_size, op_.head_size, out);
    std::fill(out + op_.head_size, out + stride_, 0.0f);
  }

  void read_rotated(Index row, Index index, const std::optional<Norm>& norm, float* out) const {
    read_head(row, index, out);
    if (norm) norm->apply(step_.kernels, out, out);
    if (!rotary_) return;
    const float* cosines = rotary_->row(row);
    step_.kernels.rotate(out, cosines, cosines + op_.rotated / 2, op_.rotated);
  }

  // A few channels of a head are often far larger than the rest, and would leave those few of a
  // byte's levels. A Hadamard matrix spreads them. It changes no dot product, and undoes itself.
  void spread_outliers(float* head) const {
    const Index block = stride_ & -stride_;  // The largest power of two that divides it.
    if (op_.cache_bits == 8) step_.kernels.hadamard_row(head, block, stride_);
  }

  void store(const Tile& tile, int thread) const {
    const Work work = work_of(thread);
    prefetch_heads(tile, first_key_head() + tile.kv_head, 1);
    prefetch_heads(tile, first_value_head() + tile.kv_head, 1);
    for (Index token = 0; token < tile.tokens; ++token) {
      const Index row = tile.first_row() + token;
      read_rotated(row, first_key_head() + tile.kv_head, op_.key_norm, work.key);
      read_head(row, first_value_head() + tile.kv_head, work.value);
      if (op_.value_norm) op_.value_norm->apply(step_.kernels, work.value, work.value);
      spread_outliers(work.key);
      spread_outliers(work.value);
      step_.kernels.store_token(head_of(tile), tile.first_position() + token, work.key, work.value);
    }
  }

  void store_all() const {
    const std::vector<Tile> pages = cut(kBlockTokens);
    if (in_.rows() == 1) {  // Less work than waking the others.
      for (const Tile& page : pages) store(page, 0);
    } else {
      step_.pool.run(pages.size(), [&](Index task, int thread) { store(pages[task], thread); });
    }
  }

  float scale_at(Index position) const {
    if (position < op_.growth_period) return op_.scale;
    const auto periods = static_cast<float>(position / op_.growth_period);
    return op_.scale * (1 + op_.growth * std::log1p(periods));
  }

  QueryTile queries_of(const Tile& tile, const Work& work) const {
    QueryTile queries{head_of(tile), work.queries, work.words, work.word_scales};
    queries.tokens = tile.tokens;
    queries.heads = group_;
    queries.first_position = tile.first_position();
    queries.window = op_.window;
    queries.ahead = ahead();
    queries.length = tile.segment->length;
    if (op_.bias_reach) {
      queries.bias_stride = op_.distance_bias.size() / op_.heads;
      const Index first_head = tile.kv_head * group_;
      queries.bias = &op_.distance_bias[first_head * queries.bias_stride + op_.bias_reach - 1];
    }
    return queries;
  }

  void read_queries(const Tile& tile, const Work& work) const {
    prefetch_heads(tile, tile.kv_head * group_, group_);
    for (Index r = 0; r < tile.tokens * group_; ++r) {
      float* query = work.queries + r * stride_;
      read_rotated(tile.first_row() + r / group_, tile.kv_head * group_ + r % group_,
                   op_.query_norm, query);
      const float scale = scale_at(tile.first_position() + r / group_);
      for (Index d = 0; d < op_.head_size; ++d) query[d] *= scale;
      spread_outliers(query);
    }
    if (op_.cache_bits != 32) step_.kernels.quantize_queries(queries_of(tile, work));
  }

  // Merges what span_result(span) gives for each of the tile's spans, and writes the output.
  template <class SpanResult>
  void merge(const Tile& tile, const Partial& merged, const SpanResult& span_result) const {
    const Index rows = tile.tokens * group_, size = op_.head_size;
    std::fill_n(merged.values, rows * stride_, 0.0f);
    std::fill_n(merged.reference, padded_rows(), kNoScore);
    std::fill_n(merged.total, padded_rows(), 0.0f);
    for (Index span = first_span(tile); span < end_span(tile); ++span) {
      step_.kernels.merge_span(span_result(span), rows, stride_, merged);
    }
    for (Index r = 0; r < rows; ++r) {
      const Index head = tile.kv_head * group_ + r % group_;
      float* row = out_.row(tile.first_row() + r / group_);
      float* values = merged.values + r * stride_;
      spread_outliers(values);
      const float sink = op_.sinks.empty() ? 0 : std::exp(op_.sinks[head] - merged.reference[r]);
      const float inverse = 1 / (merged.total[r] + sink);
      for (Index d = 0; d < size; ++d) row[head * size + d] = values[d] * inverse;
      if (head == op_.heads - 1) std::fill(row + op_.heads * size, row + out_.width(), 0.0f);
    }
  }

  void attend(const Tile& tile, int thread) const {
    const Work work = work_of(thread);
    read_queries(tile, work);
    const QueryTile queries = queries_of(tile, work);
    merge(tile, work.merged, [&](Index span) {
      step_.kernels.attend_span(queries, span, work.scratch, work.span);
      return work.span;
    });
  }

  // The same arithmetic as `attend`, with every span's result kept until all are there.
  void attend_by_span(const std::vector<Tile>& tiles) const {
    std::vector<Index> firsts{0};
    for (const Tile& tile : tiles)
      firsts.push_back(firsts.back() + end_span(tile) - first_span(tile));
    float* partials = step_.shared.reserve<float>(firsts.back() * partial_size());
    std::vector<Index> tile_read_by(step_.pool.threads(), -1);  // Tasks come in runs.
    step_.pool.run(firsts.back(), [&](Index task, int thread) {
      const Index t = std::upper_bound(firsts.begin(), firsts.end(), task) - firsts.begin() - 1;
      const Work work = work_of(thread);
      if (tile_read_by[thread] != t) {
        read_queries(tiles[t], work);
        tile_read_by[thread] = t;
      }
      step_.kernels.attend_span(queries_of(tiles[t], work), first_span(tiles[t]) + task - firsts[t],
                                work.scratch, partial_at(partials + task * partial_size()));
    });
    step_.pool.run(tiles.size(), [&](Index t, int thread) {
      merge(tiles[t], work_of(thread).merged, [&](Index span) {
        return partial_at(partials + (firsts[t] + span - first_span(tiles[t])) * partial_size());
      });
    });
  }

  const Attention& op_;
  const Step& step_;
  const Tensor &in_, *rotary_;
  Tensor& out_;
  CachePart cache_{};
  std::vector<PagedSegment> segments_;
  std::vector<int32_t> own_pages_;
  const Index group_, stride_;
  Index tile_rows_ = 0;
  std::pair<float*, Index> scratch_;
};

}  // namespace

void Attention::run(const Step& step) const { AttentionRun(*this, step).run(); }

}  // namespace inferry
