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

struct CacheLayout {
  Format format;   // f16 or f32
  int num_heads;   // key-value heads of all layers together
  int num_blocks;  // per head

  size_t head_bytes() const { return 2 * num_blocks * block_bytes(format); }
  size_t page_bytes() const { return num_heads * head_bytes(); }
  bool operator==(const CacheLayout&) const = default;
};

class KvCache {
 public:
  KvCache(CacheLayout layout, std::shared_ptr<PagePool> pool) : layout(layout), pool_(std::move(pool)) {}

  int size() const { return int(parents_.size()); }
  size_t num_bytes() const { return pages_.size() * layout.page_bytes(); }
  int position(int slot) const { return positions_[slot]; }
  CachedHead head(int index) const;

  // Adds a slot per parent, ready to be written. The parent of slot 0 is -1.
  void extend(std::span<const int> parents);
  // Appends the slots of `slot` and of its ancestors that lie off the trunk, in position order.
  void append_branch(int slot, std::vector<int>& slots) const;
  // Makes the path that ends at `slot` the trunk, and drops everything else.
  void keep(int slot);
  void trim(int num_slots);

  const CacheLayout layout;

 private:
  void make_writable(int first_slot, int end_slot);

  std::shared_ptr<PagePool> pool_;
  std::vector<Memory> pages_;
  std::vector<std::byte*> addresses_;  // The kernels read these raw pointers to the pages.
  std::vector<int> parents_, positions_;
};

}  // namespace specrace
