// Aligned memory, on huge pages where the system has them: they make long reads markedly faster.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace specrace {

using Memory = std::shared_ptr<std::byte>;

// Uninitialised, and aligned to a cache line at least. Throws std::bad_alloc.
Memory allocate(size_t num_bytes);

// Lays a model's matrices end to end. Small ones then share huge pages, and prefetching runs on into the next.
class Arena {
 public:
  Memory take(size_t num_bytes);

 private:
  Memory slab_;
  size_t used_ = 0, size_ = 0;
};

// Blocks of one size. Some that are freed are kept for reuse, as the system is slow to clear fresh ones.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  explicit Recycler(size_t block_bytes);
  Memory take();

 private:
  const size_t block_bytes_;
  std::mutex mutex_;  // a block may be freed on any thread
  std::vector<Memory> spare_;
};

// A work buffer that only grows. Its contents are lost when it does.
class Scratch {
 public:
  float* floats(size_t count);

 private:
  Memory memory_;
  size_t capacity_ = 0;
};

}  // namespace specrace
