// The cache as the ops see it: one pool of equal pages, and tables that say whose they are.
//
// Layers that keep the same kind of thing form a group. A group's block takes one or more pages,
// and each of its layers has a fixed part of one of them.
#pragma once

#include <vector>

#include "kernels.h"

namespace inferry {

constexpr int32_t kNoPage = -1;

// One sequence's blocks in one group: the pages of its first block, then those of the next.
//
// For attention, block i holds the keys and values of positions [i * kBlockTokens, (i + 1) *
// kBlockTokens), and blocks behind a window may be absent. For recurrent layers, block 0 holds the
// state before the step, which is absent at position 0, and block 1 + i receives the state at
// `state_ends[i]`.
struct PageTable {
  std::vector<int32_t> pages;
  Index first_present;  // No entry from this one on is kNoPage.
};

// Where one layer's bytes lie in every block of its group.
struct CachePart {
  uint8_t* base;  // In page 0 of the pool.
  Index pool_pages, page_bytes;
  Index group, pages_per_block, page_in_block;
  Index bytes;

  uint8_t* in_block(const PageTable& table, Index block) const {
    return base + table.pages[block * pages_per_block + page_in_block] * page_bytes;
  }
  // Whether the table has the blocks [first, end).
  bool covered_by(const PageTable& table, Index first, Index end) const {
    return table.first_present <= first * pages_per_block &&
           end * pages_per_block <= Index(table.pages.size());
  }
};

}  // namespace inferry
