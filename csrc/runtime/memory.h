// Aligned memory, on huge pages where the system has them: they make long reads markedly faster.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace specrace {

using Memory = std::shared_ptr<std::byte>;

struct Buffer {
  Memory memory;
  size_t num_bytes;
};

// Returns uninitialised memory that is aligned to a cache line at least, or throws std::bad_alloc.
Memory allocate(size_t num_bytes);

// Lays a model's matrices end to end. Small ones then share huge pages, and prefetching runs on into the next.
// Copies take from the same memory, on any thread.
class Arena {
 public:
  Memory take(size_t num_bytes) const;

 private:
  struct Slab {
    std::mutex mutex;
    Memory memory;
    size_t used = 0, size = 0;
  };
  std::shared_ptr<Slab> slab_ = std::make_shared<Slab>();
};

// Hands out pages of one size. Some freed pages are kept for reuse, because the system is slow to clear fresh ones.
class PagePool : public std::enable_shared_from_this<PagePool> {
 public:
  explicit PagePool(size_t page_bytes, bool keeps_spares = true);
  virtual ~PagePool() = default;
  virtual Memory take();
  virtual void copy(const std::byte* from, std::byte* to);  // Copying from null clears a page.

 private:
  const size_t page_bytes_;
  std::mutex mutex_;  // A page may be freed on any thread.
  std::vector<Memory> spare_;
};

// A work buffer only grows, and loses its contents when it does.
class Scratch {
 public:
  float* reserve(size_t count);
  float* data() const { return reinterpret_cast<float*>(memory_.get()); }

 private:
  Memory memory_;
  size_t capacity_ = 0;
};

}  // namespace specrace
