// The keys and values of one sequence, in pages of 32 slots that are allocated as it grows.
//
// Slots fill in the order in which tokens arrive, and each names its parent, so the cache holds a tree. Its trunk is
// the run of slots whose number equals their position. Copying a cache forks it: the two share pages until one writes.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace specrace {

// This says where each key-value head of each layer lies in a page. Heads may differ in size.
struct CacheLayout {
  struct Head {
    size_t offset;
    int num_blocks;
  };
  Format format;  // f16 or f32
  std::vector<Head> heads;
  size_t page_bytes = 0;

  // Adds a layer's heads, and returns the index of the first.
  int add_heads(int count, int head_dim);
};

class KvCache {
 public:
  KvCache(std::shared_ptr<const CacheLayout> layout, std::shared_ptr<PagePool> pool) : layout(layout), pool_(pool) {}

  int size() const { return int(parents_.size()); }
  size_t num_bytes() const { return pages_.size() * layout->page_bytes; }
  int position(int slot) const { return positions_[slot]; }
  CachedHead head(int index) const;

  // Adds a slot per parent, ready to be written. The parent of slot 0 is -1.
  void extend(std::span<const int> parents);
  // Appends the slots of `slot` and of its ancestors that lie off the trunk, in position order.
  void append_branch(int slot, std::vector<int>& slots) const;
  // Makes the path that ends at `slot` the trunk, and drops everything else.
  void keep(int slot);
  void trim(int num_slots);

  const std::shared_ptr<const CacheLayout> layout;

 private:
  void make_writable(int first_slot, int end_slot);

  std::shared_ptr<PagePool> pool_;
  std::vector<Memory> pages_;
  std::vector<std::byte*> addresses_;  // The kernels read these raw pointers to the pages.
  std::vector<int> parents_, positions_;
};

}  // namespace specrace
