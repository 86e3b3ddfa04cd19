#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

namespace specrace {

constexpr size_t kHugePage = 2 << 20;

// A sanitizer guards only what comes from malloc, and only each allocation's two ends.
#ifdef SPECRACE_SANITIZE
constexpr size_t kMapFrom = SIZE_MAX, kSlabBytes = 0, kSpareBytes = 0;
#else
constexpr size_t kMapFrom = 256 << 10, kSlabBytes = 256 << 20, kSpareBytes = 256 << 20;
#endif

// Mapped memory goes back to the system when it is freed, and takes no room until it is touched.
static Memory map(size_t num_bytes) {
  const size_t padded = num_bytes + kHugePage;
  void* start = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  std::byte* aligned = static_cast<std::byte*>(start) + -reinterpret_cast<uintptr_t>(start) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(aligned, num_bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return Memory(aligned, [start, padded](std::byte*) { munmap(start, padded); });
}

Memory allocate(size_t num_bytes) {
  if (num_bytes >= kMapFrom) return map(num_bytes);
  void* start;
  if (posix_memalign(&start, 64, num_bytes)) throw std::bad_alloc();
  return Memory(static_cast<std::byte*>(start), std::free);
}

Memory Arena::take(size_t num_bytes) const {
  auto& [mutex, memory, used, size] = *slab_;
  const std::lock_guard lock(mutex);
  if (used + num_bytes > size) {
    // Slabs grow with the model, so a tiny one does not pay for a huge page.
    const size_t new_size = std::max(num_bytes, std::min(64 * num_bytes, kSlabBytes));
    memory = allocate(new_size);
    size = new_size;
    used = 0;
  }
  used += num_bytes;
  return Memory(memory, memory.get() + used - num_bytes);
}

PagePool::PagePool(size_t page_bytes, bool keeps_spares) : page_bytes_(page_bytes) {
  if (keeps_spares) spare_.reserve(kSpareBytes / std::max(page_bytes, kHugePage));
}

void PagePool::copy(const std::byte* from, std::byte* to) {
  from ? std::memcpy(to, from, page_bytes_) : std::memset(to, 0, page_bytes_);
}

Memory PagePool::take() {
  Memory page;
  if (const std::lock_guard lock(mutex_); !spare_.empty()) {
    page = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!page) page = allocate(page_bytes_);
  return Memory(page.get(), [page, self = shared_from_this()](std::byte*) {
    const std::lock_guard lock(self->mutex_);
    if (self->spare_.size() < self->spare_.capacity()) self->spare_.push_back(page);
  });
}

float* Scratch::reserve(size_t count) {
  if (count > capacity_) {
    const size_t capacity = kSlabBytes ? count + count / 2 : count;
    memory_ = allocate(capacity * sizeof(float));
    capacity_ = capacity;
  }
  return data();
}

}  // namespace specrace
