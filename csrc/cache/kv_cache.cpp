#include "cache/kv_cache.h"

#include <algorithm>
#include <numeric>

#include "runtime/require.h"

namespace specrace {

constexpr const char* kForgotten = "the cache cannot go back that far";

KvCache::KvCache(std::shared_ptr<const CacheLayout> layout, int num_slots) : KvCache(layout) {
  require(0 < num_slots && num_slots < 1 << 24, "a text must have from 1 to 2^24 - 1 slots");
  parents_.resize(num_slots);
  positions_.resize(num_slots);
  std::iota(parents_.begin(), parents_.end(), -1);
  std::iota(positions_.begin(), positions_.end(), 0);
  num_committed_ = num_slots;
  full_.allocate_only(0, num_slots);
  sliding_.allocate_only(window_start(), num_slots);
  recurrent_.extend(num_slots, num_slots);
  recurrent_.absorb(num_slots);
}

int KvCache::min_slots() const {
  if (is_spoilt_) return size() + 1;
  return std::max(recurrent_.num_absorbed(), sliding_.first_slot() ? sliding_.first_slot() + layout->window - 1 : 0);
}

void KvCache::extend(std::span<const int> parents, int num_committed) {
  const int first_slot = size(), end_slot = first_slot + int(parents.size());
  for (int slot = first_slot; const int parent : parents) {
    require(slot == 0 ? parent == -1 : 0 <= parent && parent < slot, "a parent must be an earlier slot");
    require(parent + 1 >= min_slots(), kForgotten);
    ++slot;
  }
  for (const int parent : parents) {
    const int slot = size(), position = parent < 0 ? 0 : positions_[parent] + 1;
    positions_.push_back(position);
    parents_.push_back(parent);
    num_committed_ =
        slot < first_slot + num_committed && position == slot ? slot + 1 : std::min(num_committed_, parent + 1);
  }
  full_.make_writable(first_slot, end_slot);
  sliding_.make_writable(first_slot, end_slot);
  recurrent_.extend(end_slot, num_committed_);
}

void KvCache::finish_pass() {
  sliding_.release_before(num_committed_ + 1 - layout->window);
  recurrent_.absorb(num_committed_);
}

void KvCache::abandon_pass(int first_new_slot, bool has_run) {
  is_spoilt_ |= has_run && layout->recurrent.has_state();
  resize(first_new_slot);
}

void KvCache::append_branch(int slot, std::vector<int>& slots) const {
  const size_t start = slots.size();
  for (; positions_[slot] != slot; slot = parents_[slot]) slots.push_back(slot);
  std::reverse(slots.begin() + start, slots.end());
}

void KvCache::keep(int slot) {
  require(0 <= slot && slot < size(), "the slot is outside the cache");
  require(slot + 1 >= min_slots(), kForgotten);
  std::vector<int> branch;
  append_branch(slot, branch);
  const int end = positions_[slot] + 1, begin = end - int(branch.size());
  for (Pages* pages : {&full_, &sliding_}) pages->make_writable(begin, end);
  for (Pages* pages : {&full_, &sliding_}) pages->move(branch, begin);
  recurrent_.move(branch, begin);
  for (int position = begin; position < end; ++position) {
    parents_[position] = position - 1;
    positions_[position] = position;
  }
  resize(end);
  num_committed_ = end;
}

void KvCache::trim(int num_slots) {
  require(0 <= num_slots && num_slots <= size(), "the slot is outside the cache");
  require(num_slots == 0 || num_slots >= min_slots(), kForgotten);
  resize(num_slots);
}

std::tuple<std::vector<Buffer>, std::vector<Buffer>, std::vector<Buffer>> KvCache::buffers() {
  require(size() > 0 && positions_.back() == size() - 1 && size() >= min_slots(), "the cache must hold a text");
  require(!layout->recurrent.has_layers() || recurrent_.num_absorbed() == size(),
          "the recurrent state must have taken in every slot");
  return {full_.buffers(0, size()), sliding_.buffers(window_start(), size()), recurrent_.buffers()};
}

void KvCache::resize(int num_slots) {
  parents_.resize(num_slots);
  positions_.resize(num_slots);
  full_.trim(num_slots);
  sliding_.trim(num_slots);
  recurrent_.trim(num_slots);
  num_committed_ = std::min(num_committed_, num_slots);
  is_spoilt_ &= num_slots > 0;
}

}  // namespace specrace
