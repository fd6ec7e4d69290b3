// Draws an index from a long list of weights.
#pragma once

#include <algorithm>
#include <vector>

#include "memory.h"

namespace inferry {

// The part at which `share` of the total lies, and the share of that part which comes before it.
template <class Part>
std::pair<Index, double> locate(const Part* parts, Index count, double share) {
  double total = 0;
  for (Index i = 0; i < count; ++i) total += parts[i];
  require(total > 0 && total < 1e300, "the weights must have a positive, finite sum");
  Index found = 0;
  double before = 0, sum = 0;
  for (Index i = 0; i < count && sum <= share * total; sum += parts[i++]) {
    if (parts[i] > 0) found = i, before = sum;
  }
  return {found, (share * total - before) / parts[found]};
}

// Finding the block first leaves two short sums that must run in order.
inline Index draw(const float* weights, Index count, double share) {
  constexpr Index kBlock = 256;
  std::vector<double> blocks(divide_up(count, kBlock));
  for (Index start = 0; start < count; start += kBlock) {
    const Index end = std::min(count, start + kBlock), whole = end - end % kLanes;
    float lanes[kLanes] = {};
    for (Index at = start; at < whole; at += kLanes) {
      for (Index i = 0; i < kLanes; ++i) lanes[i] += weights[at + i];
    }
    for (Index at = whole; at < end; ++at) lanes[0] += weights[at];
    for (const float lane : lanes) blocks[start / kBlock] += lane;
  }
  const auto [block, within] = locate(blocks.data(), blocks.size(), share);
  const Index first = block * kBlock;
  return first + locate(weights + first, std::min(kBlock, count - first), within).first;
}

}  // namespace inferry
