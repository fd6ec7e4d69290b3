#include "pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#ifdef INFERRY_X86
#include <immintrin.h>
#endif

namespace inferry {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the serial gaps within a step, and than most gaps between two steps of a decode.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// Waits a few microseconds for `ready`, and then offers the core to any thread that wants it.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 128; ++i) {
    if (ready()) return true;
#ifdef INFERRY_X86
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Returns a task, or -1 when the range is empty.
Index claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint64_t begin = seen & 0xFFFFFFFF, end = seen >> 32;
    if (begin >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                    std::memory_order_relaxed)) {
      return static_cast<Index>(from_front ? begin : end - 1);
    }
  }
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

void Pool::share_out(Index count, const void* context, Call call) {
  if (count > INT32_MAX) throw std::length_error("too many tasks for one round");
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const uint64_t parts = active(), total = count;
  for (uint64_t part = 0; part < parts; ++part) {
    const uint64_t begin = total * part / parts, end = total * (part + 1) / parts;
    shares_[part].range.store(end << 32 | begin, std::memory_order_release);
  }
  // Both are sequentially consistent: a helper sees the new round, or is seen to be asleep.
  round_.fetch_add(1);
  if (sleepers_.load() > 0) {
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }
  work(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::work(int thread) {
  Index finished = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<uint64_t>& range = shares_[(thread + i) % threads()].range;
    for (Index task; (task = claim(range, i == 0)) >= 0; ++finished) call_(context_, task, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

// Returns false when the pool stops.
bool Pool::await_round(int thread, uint64_t seen) {
  const auto begun = [&] { return round_.load() != seen; };
  for (const auto until = Clock::now() + kSpinTime; thread < active() && Clock::now() < until;) {
    if (spin(begun)) return true;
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
    if (thread < active()) work(thread);
  }
}

}  // namespace inferry
