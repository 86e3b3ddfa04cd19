#include "cache/pages.h"

#include <algorithm>

#include "cache/device_caches.h"

namespace specrace {

int PageLayout::add_heads(int count, int head_dim) {
  for (int i = 0; i < count; ++i) {
    heads.push_back({page_bytes, blocks_for(head_dim)});
    page_bytes += 2 * blocks_for(head_dim) * block_bytes(format);
  }
  return int(heads.size()) - count;
}

CachedHead Pages::head(int index) const {
  return {layout_.format, addresses_.data(), int(pages_.size()), layout_.heads[index].offset,
          layout_.heads[index].num_blocks};
}

void Pages::make_writable(int first_slot, int end_slot) {
  if (layout_.page_bytes == 0 || first_slot == end_slot) return;
  for (int page = first_slot / kBlock; page < blocks_for(end_slot); ++page) {
    if (page == int(pages_.size())) {
      addresses_.resize(page + 1);
      pages_.push_back(layout_.pool->take());
    } else if (pages_[page].use_count() > 1) {
      Memory copy = layout_.pool->take();
      layout_.pool->copy(pages_[page].get(), copy.get());
      pages_[page] = std::move(copy);
    }
    addresses_[page] = pages_[page].get();
  }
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

void Pages::move(const std::vector<int>& slots, int first_slot) {
  if (auto* device = dynamic_cast<DevicePool*>(layout_.pool.get())) {
    for (int to = first_slot; const int from : slots) {
      device->move(addresses_[from / kBlock], from % kBlock, addresses_[to / kBlock], to % kBlock);
      ++to;
    }
    return;
  }
  const auto move_one = layout_.format == Format::f32 ? move_slot<float> : move_slot<uint16_t>;
  for (int index = 0; index < int(layout_.heads.size()); ++index) {
    for (int i = 0; i < int(slots.size()); ++i) move_one(head(index), slots[i], first_slot + i);
  }
}

void Pages::release_before(int slot) {
  for (; num_released_ < std::min(slot / kBlock, int(pages_.size())); ++num_released_) {
    pages_[num_released_].reset();
    addresses_[num_released_] = nullptr;
  }
}

void Pages::trim(int num_slots) {
  // One spare page stays, or drafts that cross a page's edge would allocate it again every round.
  pages_.resize(std::min<size_t>(pages_.size(), num_slots ? blocks_for(num_slots) + 1 : 0));
  if (num_slots == 0) num_released_ = 0;
}

void Pages::allocate_only(int first_slot, int end_slot) {
  if (layout_.page_bytes == 0) return;
  num_released_ = first_slot / kBlock;
  pages_.resize(num_released_);
  addresses_.resize(num_released_);
  make_writable(num_released_ * kBlock, end_slot);
}

std::vector<Buffer> Pages::buffers(int first_slot, int end_slot) {
  std::vector<Buffer> found;
  if (layout_.page_bytes == 0) return found;
  make_writable(end_slot, padded(end_slot));
  move(std::vector(padded(end_slot) - end_slot, end_slot - 1), end_slot);
  for (int page = first_slot / kBlock; page < blocks_for(end_slot); ++page) {
    found.push_back({pages_[page], layout_.page_bytes});
  }
  return found;
}

}  // namespace specrace
