// A thread pool for jobs that last microseconds.
//
// A job's items are dealt out in consecutive shares, so that each thread reads one long run of memory. A thread that
// finishes early takes items from the others, and a job never waits for a thread that has not joined it. A small
// job takes only a few of the threads. Between jobs the workers spin briefly, then sleep.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace specrace {

struct TracedJob {
  const char* name;
  int num_threads;
  double serial_seconds = 0;  // The time between the previous job and this one.
  std::vector<double> item_seconds = {};
};

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);  // The calling thread counts as one.
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls task(item, thread) for each item below num_items, on at most `max_threads` threads. Tasks must not throw.
  // Callers must hold `in_use`.
  template <class Task>
  void run(const char* name, int num_items, int max_threads, const Task& task) {
    const Call call = [](const void* task, int item, int thread) { (*static_cast<const Task*>(task))(item, thread); };
    run(name, num_items, std::min({num_items, max_threads, size()}), &task, call);
  }

  // Between these two calls, the calling thread does every job alone and times its items. The work is split as for the
  // pool's whole size, so a small machine can show how well it would fill a large one.
  void start_trace();
  std::vector<TracedJob> stop_trace();

  std::mutex in_use;

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Share {
    std::atomic<int> next;
    int end;
  };
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wakeup;
  };

  void run(const char* name, int num_items, int num_threads, const void* task, Call call);
  void run_traced(TracedJob job, int num_items, const void* task, Call call);
  void take_items(int thread);
  void worker_loop(int thread);
  uint64_t await_job(uint64_t last_job);
  void wake();
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<Workers> workers_;
  const pid_t owner_;
  std::optional<std::vector<TracedJob>> trace_;
  std::chrono::steady_clock::time_point last_traced_;

  alignas(128) std::atomic<uint64_t> job_{0};  // This counter is odd while a job is open.
  std::atomic<int> num_wanted_{0};             // Only the threads below this number take part in the job.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<int> num_asleep_{0};
  alignas(128) std::atomic<int> num_joined_{0};
};

}  // namespace specrace
