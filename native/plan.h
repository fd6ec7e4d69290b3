// A plan is a list of ops over numbered tensors. It knows no model.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cache.h"
#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace inferry {

// One sequence's rows in a flat batch.
struct Segment {
  Index first_row, rows, first_position;
  std::vector<PageTable> tables;    // One for each group of the cache.
  std::vector<int32_t> state_ends;  // The lengths at which recurrent layers save their state.
};

struct Batch {
  std::vector<int32_t> tokens;
  std::vector<std::vector<int32_t>> other_ids;  // Each has one for every token, such as its type.
  std::vector<Segment> segments;
  std::vector<int32_t> selected_rows;
  Index highest_page = kNoPage;
  // If not 0, the only segment is one slice of a sequence of this length, which has no cache.
  Index whole_length = 0;

  // Throws unless the segment has the blocks [first, end) of this part's group, within the pool.
  void require_blocks(const CachePart& part, const Segment& segment, Index first, Index end) const {
    require(highest_page < part.pool_pages, "a page is outside the cache");
    require(part.group < Index(segment.tables.size()) &&
                part.covered_by(segment.tables[part.group], first, end),
            "a page table does not cover its sequence");
  }
};

// What the ops under one label have taken and done. The counts are the least that their job needs.
struct Cost {
  double seconds, bytes, byte_products, float_products;
};

// What an op works with during one run.
struct Step {
  const Kernels& kernels;
  Pool& pool;
  const Batch& batch;
  std::vector<Tensor>& tensors;
  Scratch &shared, &per_thread, &pages;
  Cost* cost;                // The running op adds its counts.
  const Upcoming* upcoming;  // The next weights after its own.

  // Gives each thread `count` values of its own: those of thread t start at t * stride.
  template <class T>
  std::pair<T*, Index> thread_scratch(Index count) const {
    const Index stride = round_up(count, 2 * kLine);
    return {per_thread.reserve<T>(stride * pool.threads()), stride};
  }

  // Calls body(row, thread) for each row, in tasks large enough to be worth sharing.
  template <class Body>
  void for_rows(Index rows, const Body& body) const {
    constexpr Index kRowsPerTask = 4;
    pool.run(divide_up(rows, kRowsPerTask), [&](Index task, int thread) {
      const Index end = std::min(rows, (task + 1) * kRowsPerTask);
      for (Index row = task * kRowsPerTask; row < end; ++row) body(row, thread);
    });
  }
};

// An op checks the shapes of its tensors before it touches them, and throws where they are wrong.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(const Step& step) const = 0;
  // The first weights that it streams, if any.
  virtual Upcoming weights() const { return {}; }
};

struct Binding {
  Index tensor;
  float* data;
  Index rows, width;
};

class Plan {
 public:
  Plan(const Kernels& kernels, Index tensors) : kernels_(kernels), tensors_(tensors) {}

  // `used` lists the op's tensors: its output, then its inputs, with -1 for an absent one.
  void add(std::string label, std::initializer_list<Index> used, std::unique_ptr<Op> op);
  // Runs the ops [first, end). Tensors that are not bound last from one run to the next, so a long
  // plan can be run in parts.
  void run(Pool& pool, const Batch& batch, const std::vector<Binding>& bindings, Index first,
           Index end);
  Index size() const { return entries_.size(); }
  // Frees the working memory; the next run takes what it needs again.
  void trim();
  // By label, since the last call.
  std::map<std::string, Cost> take_profile();

 private:
  struct Entry {
    std::unique_ptr<Op> op;
    Cost* cost;
    Upcoming upcoming;
  };
  bool exists(Index tensor) const { return tensor >= 0 && tensor < Index(tensors_.size()); }

  const Kernels& kernels_;
  std::vector<Entry> entries_;
  std::map<std::string, Cost> costs_;
  std::vector<Tensor> tensors_;
  Scratch shared_, per_thread_, pages_;
};

}  // namespace inferry
