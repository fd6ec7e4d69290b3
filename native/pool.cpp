#include "pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#ifdef INFERRY_X86
#include <immintrin.h>
#endif

#include "memory.h"
#include "prefetch.h"

namespace inferry {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the serial gaps within a step, and than most gaps between two steps of a decode.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// A round and a share are each a tag of 24 bits, and two fields of 20.
constexpr uint64_t kField = 1 << 20;
constexpr uint64_t tag_of(uint64_t word) { return word / kField / kField; }
constexpr uint64_t word_of(uint64_t tag, uint64_t high, uint64_t low) {
  return (tag * kField + high) * kField + low;
}

// A waiting thread looks up after each piece, and stops before its second-level cache is full.
constexpr Index kPiece = 1024, kMostFetched = 384 * 1024;

constexpr auto kRelaxed = std::memory_order_relaxed;

void relax() {
#ifdef INFERRY_X86
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

Pool::Pool(int threads) : shares_(std::max(threads, 1)), active_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      helpers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  resume_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::set_active(int count) {
  {
    std::lock_guard lock(mutex_);
    active_ = std::clamp(count, 1, threads());
  }
  resume_.notify_all();
}

void Pool::expect(const Upcoming& weights) {
  for (int i = 0; i < 2; ++i) {
    upcoming_[i][0].store(weights[i].address, kRelaxed);
    upcoming_[i][1].store(weights[i].bytes, kRelaxed);
  }
}

// Returns false when there is nothing more to fetch.
bool Pool::fetch_piece(int thread) {
  Share& own = shares_[thread];
  const uintptr_t first = upcoming_[0][0].load(kRelaxed);
  if (own.fetching != first) own.fetching = first, own.fetched = 0;
  const Index parts = active(), pieces = Index(upcoming_[0][1].load(kRelaxed)) / parts / kPiece;
  if (own.fetched >= std::min(pieces, kMostFetched / kPiece)) return false;
  for (const auto& [address, bytes] : upcoming_) {
    const Index share = Index(bytes.load(kRelaxed)) / parts, size = share / pieces;
    const uintptr_t start = address.load(kRelaxed) + share * thread + size * own.fetched;
    for (Index at = 0; at < size; at += kLine) prefetch(start + at);
  }
  ++own.fetched;
  return true;
}

// Waits a few microseconds for `ready`, and then offers the core to any thread that wants it.
template <class Ready>
bool Pool::spin(int thread, const Ready& ready) {
  for (int i = 0; i < 128;) {
    if (ready()) return true;
    if (!fetch_piece(thread)) relax(), ++i;
  }
  std::this_thread::yield();
  return false;
}

void Pool::share_out(Index count, const void* context, Call call) {
  if (count >= Index(kField)) throw std::length_error("too many tasks for one round");
  uint64_t tag = tag_of(round_.load(kRelaxed)) + 1;
  if (!word_of(tag, 0, 0)) {  // The tags begin again, so no share may keep an old one.
    round_.store(0);
    for (Share& share : shares_) share.taken.store(0);
    tag = 1;
  }
  context_ = context;
  call_ = call;
  unfinished_.store(count, kRelaxed);
  // Both are sequentially consistent: a helper sees the new round, or is seen to be asleep.
  const uint64_t round = word_of(tag, active(), count);
  round_.store(round);
  if (sleepers_.load() > 0) {
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }
  work(0, round);
  while (!spin(0, [&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// Returns a range of tasks, which is empty when the share is. It takes a quarter of what is left,
// since each claim stalls the stream of weights, and each new place begins with a wait for memory.
std::pair<Index, Index> Pool::claim(uint64_t round, int share, bool own) {
  const Index parts = round / kField % kField, count = round % kField;
  std::atomic<uint64_t>& taken = shares_[share].taken;
  for (uint64_t seen = taken.load();;) {
    const bool begun = tag_of(seen) == tag_of(round);
    if (!begun && round_.load() != round) return {};
    const uint64_t before = begun ? seen : word_of(tag_of(round), 0, 0);
    const Index begin = count * share / parts + before % kField;
    const Index end = count * (share + 1) / parts - before / kField % kField;
    if (begin >= end) return {};
    const Index size = divide_up(end - begin, 4);
    if (taken.compare_exchange_weak(seen, before + size * (own ? 1 : kField))) {
      return own ? std::pair(begin, begin + size) : std::pair(end - size, end);
    }
  }
}

// Looking through the others' shares ends with the round, so it delays nobody.
void Pool::work(int thread, uint64_t round) {
  const int parts = round / kField % kField;
  for (int i = 0; i < parts && thread < parts; ++i) {
    Index finished = 0;
    for (;;) {
      const auto [begin, end] = claim(round, (thread + i) % parts, i == 0);
      if (begin == end) break;
      for (Index task = begin; task < end; ++task, ++finished) call_(context_, task, thread);
    }
    const Index left = finished
                           ? unfinished_.fetch_sub(finished, std::memory_order_release) - finished
                           : unfinished_.load(kRelaxed);
    if (!left) return;
  }
}

// Returns false when the pool stops.
bool Pool::await_round(int thread, uint64_t seen) {
  const auto begun = [&] { return round_.load() != seen; };
  for (const auto until = Clock::now() + kSpinTime; thread < active() && Clock::now() < until;) {
    if (spin(thread, begun)) return true;
  }
  std::unique_lock lock(mutex_);
  resume_.wait(lock, [&] { return stopping_ || thread < active(); });
  ++sleepers_;
  wake_.wait(lock, [&] { return stopping_ || begun(); });
  --sleepers_;
  return !stopping_;
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; await_round(thread, seen);) {
    seen = round_.load();
    work(thread, seen);
  }
}

}  // namespace inferry
