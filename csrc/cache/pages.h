// The keys and values that some layers hold for one sequence, in pages of 32 slots that are allocated as it grows.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace specrace {

// A layout says where each key-value head of those layers lies in a page. Heads may differ in size.
struct PageLayout {
  struct Head {
    size_t offset;
    int num_blocks;
  };
  Format format = Format::f16;  // f16 or f32
  std::vector<Head> heads = {};
  size_t page_bytes = 0;
  std::shared_ptr<PagePool> pool;  // The pool is made once all heads have been added.

  // Adds a layer's heads, and returns the index of the first.
  int add_heads(int count, int head_dim);
};

// A copy shares its pages with the original until one of them writes.
class Pages {
 public:
  explicit Pages(const PageLayout& layout) : layout_(layout) {}

  CachedHead head(int index) const;
  const std::vector<Memory>& all() const { return pages_; }  // Those that were released are null.
  int first_slot() const { return num_released_ * kBlock; }
  size_t num_bytes() const { return (pages_.size() - num_released_) * layout_.page_bytes; }

  void make_writable(int first_slot, int end_slot);
  // Moves these slots, in order, to the writable slots from `first_slot` on.
  void move(const std::vector<int>& slots, int first_slot);
  void release_before(int slot);
  void trim(int num_slots);
  // Makes empty pages into uninitialised ones for these slots, as if all earlier ones had been released.
  void allocate_only(int first_slot, int end_slot);
  // Returns the pages of these slots. The rest of the last page is overwritten, so that it shows no stale memory.
  std::vector<Buffer> buffers(int first_slot, int end_slot);

 private:
  const PageLayout& layout_;
  std::vector<Memory> pages_;
  std::vector<std::byte*> addresses_;  // The kernels read these raw pointers to the pages.
  int num_released_ = 0;
};

}  // namespace specrace
