#include "cache/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "runtime/require.h"

namespace specrace {

int CacheLayout::add_heads(int count, int head_dim) {
  for (int i = 0; i < count; ++i) {
    heads.push_back({page_bytes, blocks_for(head_dim)});
    page_bytes += 2 * blocks_for(head_dim) * block_bytes(format);
  }
  return int(heads.size()) - count;
}

CachedHead KvCache::head(int index) const {
  return {layout->format, addresses_.data(), layout->heads[index].offset, layout->heads[index].num_blocks};
}

void KvCache::make_writable(int first_slot, int end_slot) {
  for (int page = first_slot / kBlock; page < blocks_for(end_slot); ++page) {
    if (page == int(pages_.size())) {
      addresses_.resize(page + 1);
      pages_.push_back(pool_->take());
    } else if (pages_[page].use_count() > 1) {
      Memory copy = pool_->take();
      std::memcpy(copy.get(), pages_[page].get(), layout->page_bytes);
      pages_[page] = std::move(copy);
    }
    addresses_[page] = pages_[page].get();
  }
}

void KvCache::extend(std::span<const int> parents) {
  int slot = size();
  for (const int parent : parents) {
    require(slot == 0 ? parent == -1 : 0 <= parent && parent < slot, "a parent must be an earlier slot");
    ++slot;
  }
  make_writable(size(), slot);
  for (const int parent : parents) {
    positions_.push_back(parent < 0 ? 0 : positions_[parent] + 1);
    parents_.push_back(parent);
  }
}

void KvCache::append_branch(int slot, std::vector<int>& slots) const {
  const size_t start = slots.size();
  for (; positions_[slot] != slot; slot = parents_[slot]) slots.push_back(slot);
  std::reverse(slots.begin() + start, slots.end());
}

template <class Element>
static void move_slot(const CachedHead& head, int from, int to) {
  const auto* source = reinterpret_cast<const Element*>(head.pages[from / kBlock] + head.offset);
  auto* target = reinterpret_cast<Element*>(head.pages[to / kBlock] + head.offset);
  from %= kBlock;
  to %= kBlock;
  for (int i = 0; i < head.num_blocks * kBlock; ++i) target[i * kBlock + to] = source[i * kBlock + from];
  for (int block = head.num_blocks; block < 2 * head.num_blocks; ++block) {
    std::copy_n(source + (block * kBlock + from) * kBlock, kBlock, target + (block * kBlock + to) * kBlock);
  }
}

void KvCache::keep(int slot) {
  require(0 <= slot && slot < size(), "the slot is outside the cache");
  std::vector<int> branch;
  append_branch(slot, branch);
  const int end = positions_[slot] + 1, begin = end - int(branch.size());
  if (begin < end) make_writable(begin, end);
  const auto move = layout->format == Format::f32 ? move_slot<float> : move_slot<uint16_t>;
  for (int index = 0; index < int(layout->heads.size()); ++index) {
    for (int position = begin; position < end; ++position) move(head(index), branch[position - begin], position);
  }
  for (int position = begin; position < end; ++position) {
    parents_[position] = position - 1;
    positions_[position] = position;
  }
  trim(end);
}

void KvCache::trim(int num_slots) {
  require(0 <= num_slots && num_slots <= size(), "the slot is outside the cache");
  parents_.resize(num_slots);
  positions_.resize(num_slots);
  // One spare page stays, or drafts that cross a page's edge would allocate it again every round.
  pages_.resize(std::min<size_t>(pages_.size(), num_slots ? blocks_for(num_slots) + 1 : 0));
}

}  // namespace specrace
