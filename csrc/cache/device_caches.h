// The caches of layers that run on a GPU. The same KvCache keeps their books, but its pages are only numbers, and the
// device is told what to copy. Python's interpreter lock guards everything here.
#pragma once

#include <functional>

#include "cache/batch.h"

namespace specrace {

// A page holds only its number. A place is that number times the slots of a page, plus a slot.
class DevicePool : public PagePool {
 public:
  // `grow` makes room on the device for more pages, and returns how many there are now.
  DevicePool(int slots_per_page, std::function<int()> grow)
      : PagePool(sizeof(int)), slots_per_page_(slots_per_page), grow_(std::move(grow)) {}

  static int number_of(const void* page) { return page ? *static_cast<const int*>(page) : -1; }

  Memory take() override;
  void copy(const std::byte* from, std::byte* to) override;
  void move(const std::byte* from, int from_slot, const std::byte* to, int to_slot);

  // The moves that the device has yet to make, in order, as pairs of places. A move from -1 clears a slot.
  std::vector<int> moves;

 private:
  const int slots_per_page_;
  const std::function<int()> grow_;
  int num_pages_ = 0;
  std::vector<int> free_;
};

// A pool is null if no layer needs it.
class DeviceCaches {
 public:
  using Pool = std::shared_ptr<DevicePool>;
  DeviceCaches(Pool full, Pool sliding, int window, Pool states, Pool records, int lookback);

  KvCache new_cache() const { return KvCache(layout_); }

  // The table is the one that backends/gpu/kernels/batch.h describes. The other fields size the launches.
  struct Pass {
    std::vector<int> table, positions;
    int num_steps = 0, num_scratch_states = 0, most_old_slots = 0;
  };
  // Extends the inputs' caches, unless it `only_reads` them, and has `launch` run the pass.
  void run(std::span<const ForwardInput> inputs, bool only_reads, const std::function<void(Pass)>& launch) const;

 private:
  Pass describe(const Batch& batch) const;

  const std::shared_ptr<CacheLayout> layout_ = std::make_shared<CacheLayout>();
};

}  // namespace specrace
