// The thread pool.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace inferry {

struct Extent {
  uintptr_t address;
  Index bytes;
};
using Upcoming = std::array<Extent, 2>;  // Codes, and their scales.

// Runs numbered tasks on the calling thread and its helpers. One thread calls it at a time.
//
// Each thread takes tasks from the front of its own contiguous share, which keeps its prefetches
// useful, and then steals from the back of the others'. The caller waits for the tasks and not for
// the threads, so a helper that the system has descheduled holds up only the tasks that it took.
// Starting a round is one store, however many threads there are.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }
  int active() const { return active_.load(std::memory_order_relaxed); }
  // Leaves the other helpers asleep, for when another process needs their cores.
  void set_active(int threads);

  // Names the weights that the round after the next will read in equal shares. A thread that has to
  // wait fetches the start of its share meanwhile. They need not stay valid.
  void expect(const Upcoming& weights);

  // Calls body(task, thread) for each task in [0, count). The body must not throw.
  template <class Body>
  void run(Index count, const Body& body) {
    if (count == 1 || active() == 1) {
      for (Index task = 0; task < count; ++task) body(task, 0);
    } else if (count > 0) {
      share_out(count, &body, [](const void* context, Index task, int thread) {
        (*static_cast<const Body*>(context))(task, thread);
      });
    }
  }

 private:
  using Call = void (*)(const void* context, Index task, int thread);

  struct alignas(2 * kLine) Share {
    // The tasks taken from each end, under the tag of their round. In any other round, none are.
    std::atomic<uint64_t> taken{0};
    // Only its own thread uses these: what it is fetching, and how many pieces it has.
    alignas(2 * kLine) uintptr_t fetching = 0;
    Index fetched = 0;
  };

  void share_out(Index count, const void* context, Call call);
  std::pair<Index, Index> claim(uint64_t round, int share, bool own);
  void work(int thread, uint64_t round);
  template <class Ready>
  bool spin(int thread, const Ready& ready);
  bool fetch_piece(int thread);
  void serve(int thread);
  bool await_round(int thread, uint64_t seen);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  alignas(2 * kLine) std::atomic<uint64_t> round_{0};  // Its tag, its shares and its tasks.
  // Read only by a thread that has claimed a task, and the round cannot end before that task does.
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uintptr_t> upcoming_[2][2] = {};  // A mix of old and new only wastes a fetch.
  std::atomic<int> active_;
  std::atomic<int> sleepers_{0};
  alignas(2 * kLine) std::atomic<Index> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_, resume_;
  bool stopping_ = false;
};

}  // namespace inferry
