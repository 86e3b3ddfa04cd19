#include "runtime/thread_pool.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <set>
#include <stdexcept>

#include "runtime/cpu.h"

namespace specrace {

// Workers spin through the Python code between two model calls, because waking one costs more than a small job.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
// Yielding now and then lets the awaited thread run when there are more threads than cores.
constexpr unsigned kSpinsPerYield = 2048;

// Engines share a pool, so one may hold `in_use` while another's thread forks. Nobody would unlock it in the child.
static std::mutex pools_mutex;
static auto& pools = *new std::set<ThreadPool*>;  // Never destroyed, since a pool may outlive static objects.
static void unlock_pools_in_child() {
  for (ThreadPool* pool : pools) new (&pool->in_use) std::mutex;
  pools_mutex.unlock();
}
[[maybe_unused]] static const int fork_handlers =
    pthread_atfork([] { pools_mutex.lock(); }, [] { pools_mutex.unlock(); }, unlock_pools_in_child);

ThreadPool::ThreadPool(int num_threads) : workers_(std::make_unique<Workers>()), owner_(getpid()) {
  if (num_threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  shares_ = std::vector<Share>(num_threads);
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_->threads.emplace_back(&ThreadPool::worker_loop, this, thread);
    }
    const std::lock_guard lock(pools_mutex);
    pools.insert(this);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() == owner_) {
    stop();
  } else {
    static_cast<void>(workers_.release());  // A forked child has no workers, and would wait for them forever.
  }
  const std::lock_guard lock(pools_mutex);
  pools.erase(this);
}

void ThreadPool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& thread : workers_->threads) thread.join();
}

void ThreadPool::wake() {
  if (getpid() != owner_) return;
  const std::lock_guard lock(workers_->mutex);
  workers_->wakeup.notify_all();
}

void ThreadPool::start_trace() {
  const std::lock_guard lock(in_use);
  trace_.emplace();
  last_traced_ = std::chrono::steady_clock::now();
}

std::vector<TracedJob> ThreadPool::stop_trace() {
  const std::lock_guard lock(in_use);
  return std::exchange(trace_, std::nullopt).value_or(std::vector<TracedJob>());
}

void ThreadPool::run_traced(TracedJob job, int num_items, const void* task, Call call) {
  const auto lap = [this] {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_traced_, now)).count();
  };
  job.serial_seconds = lap();
  job.item_seconds.resize(num_items);
  std::vector<double>& seconds = trace_->emplace_back(std::move(job)).item_seconds;
  lap();
  for (int item = 0; item < num_items; ++item) {
    call(task, item, 0);
    seconds[item] = lap();
  }
}

void ThreadPool::run(const char* name, int num_items, int num_threads, const void* task, Call call) {
  if (trace_) return run_traced({name, num_threads}, num_items, task, call);
  if (num_threads <= 1) {
    for (int item = 0; item < num_items; ++item) call(task, item, 0);
    return;
  }
  for (int thread = 0; thread < num_threads; ++thread) {
    shares_[thread].next.store(int(int64_t(num_items) * thread / num_threads), std::memory_order_relaxed);
    shares_[thread].end = int(int64_t(num_items) * (thread + 1) / num_threads);
  }
  num_wanted_.store(num_threads, std::memory_order_relaxed);
  task_ = task;
  call_ = call;
  ++job_;
  if (num_asleep_ > 0) wake();
  take_items(0);
  ++job_;
  for (unsigned spins = 1; num_joined_ > 0; ++spins) {
    if (spins % kSpinsPerYield) {
      cpu_relax();
    } else if (getpid() == owner_) {
      std::this_thread::yield();
    } else {
      num_joined_ = 0;  // A late worker had joined at the instant of a fork, and in this child it will never leave.
    }
  }
}

void ThreadPool::take_items(int thread) {
  const int num_shares = num_wanted_.load(std::memory_order_relaxed);
  for (int offset = 0; offset < num_shares; ++offset) {
    Share& share = shares_[(thread + offset) % num_shares];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int item = share.next.fetch_add(1, std::memory_order_relaxed);
      if (item < share.end) call_(task_, item, thread);
    }
  }
}

uint64_t ThreadPool::await_job(uint64_t last_job) {
  uint64_t job = last_job;
  const auto has_work = [&] { return job = job_, stopping_ || (job % 2 == 1 && job != last_job); };
  auto spin_deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned spins = 1; !has_work(); ++spins) {
    if (spins % kSpinsPerYield) {
      cpu_relax();
    } else if (std::chrono::steady_clock::now() < spin_deadline) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(workers_->mutex);
      ++num_asleep_;
      if (!has_work()) workers_->wakeup.wait(lock);
      --num_asleep_;
      spin_deadline = std::chrono::steady_clock::now() + kSpinTime;  // This job may be over, but more will follow.
    }
  }
  return job;
}

void ThreadPool::worker_loop(int thread) {
  const FlushDenormals flush;
  for (uint64_t job = await_job(0); !stopping_; job = await_job(job)) {
    if (thread >= num_wanted_.load(std::memory_order_relaxed)) continue;
    ++num_joined_;
    if (job_ == job) take_items(thread);  // The job is still open, so run() will wait for this thread.
    --num_joined_;
  }
}

}  // namespace specrace
