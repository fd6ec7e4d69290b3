// What the ops with a recurrent state have in common.
#pragma once

#include "plan.h"

namespace inferry {

// Throws unless each sequence has the blocks for its state before the step, and for those it saves.
inline void require_states(const Batch& batch, const CachePart& state) {
  for (const Segment& segment : batch.segments) {
    const Index first_block = segment.first_position == 0 ? 1 : 0;
    batch.require_blocks(state, segment, first_block, 1 + segment.state_ends.size());
  }
}

inline float* state_in(const CachePart& state, const Segment& segment, Index block) {
  return reinterpret_cast<float*>(state.in_block(segment.tables[state.group], block));
}

// Cuts a segment's rows where states are saved, and calls body(first, end, saved) for each piece in
// order. `saved` is where the state after the piece belongs, or null if it is not wanted.
template <class Body>
void for_pieces(const CachePart& state, const Segment& segment, const Body& body) {
  Index first = 0, block = 1;
  for (const int32_t state_end : segment.state_ends) {
    const Index end = state_end - segment.first_position;
    body(first, end, state_in(state, segment, block++));
    first = end;
  }
  if (first < segment.rows) body(first, segment.rows, nullptr);
}

}  // namespace inferry
