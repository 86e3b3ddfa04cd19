// What comes before a forward pass: checking the arguments, and sizing the buffers.
#include "decoder.h"

#include <algorithm>
#include <utility>

#include "runtime/cpu.h"

namespace specrace {

constexpr int kMaxRows = 4096;  // keeps every index into the activations within an int

static void require_shape(const Matrix& matrix, int num_outputs, int num_inputs) {
  require(matrix.num_outputs == num_outputs && matrix.num_inputs == num_inputs, "a matrix has the wrong shape");
}

Decoder::Decoder(Model model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool)
    : model_(std::move(model)), kernels_(kernels), pool_(std::move(pool)), threads_(pool_->size()) {
  width_ = model_.embedding.num_inputs;
  head_dim_ = 2 * int(model_.frequencies.size());
  require(!model_.layers.empty() && 0 < head_dim_ && head_dim_ <= kMaxHeadDim, "unsupported head size or depth");
  num_heads_ = model_.layers[0].query.num_outputs / head_dim_;
  num_kv_heads_ = model_.layers[0].key.num_outputs / head_dim_;
  require(num_kv_heads_ > 0 && num_heads_ % num_kv_heads_ == 0, "heads must form equal groups");
  require(model_.head.num_inputs == width_ && int(model_.final_norm.size()) == width_, "the head has the wrong shape");
  for (const Layer& layer : model_.layers) {
    require_shape(layer.query, num_heads_ * head_dim_, width_);
    require_shape(layer.key, num_kv_heads_ * head_dim_, width_);
    require_shape(layer.value, num_kv_heads_ * head_dim_, width_);
    require_shape(layer.output, width_, num_heads_ * head_dim_);
    const int hidden = model_.layers[0].gate.num_outputs;
    require_shape(layer.gate, hidden, width_);
    require_shape(layer.up, hidden, width_);
    require_shape(layer.down, width_, hidden);
    require(int(layer.attention_norm.size()) == width_ && int(layer.mlp_norm.size()) == width_, "norm size");
    for (const auto* weight : {&layer.query_norm, &layer.key_norm}) {
      require(weight->empty() || int(weight->size()) == head_dim_, "head norm size");
    }
    require(take_same_activations(layer.key.format, layer.query.format) &&
                take_same_activations(layer.value.format, layer.query.format) &&
                take_same_activations(layer.up.format, layer.gate.format),
            "matrices that share inputs must take them in the same form");
    require(layer.window > 0, "a window must hold the token itself");
  }
  // An extra cache line keeps rows from competing for the same cache sets when widths are powers of two.
  constexpr int kSkew = 16;
  residual_stride_ = padded(width_) + kSkew;
  attended_stride_ = padded(num_heads_ * head_dim_) + kSkew;
  projected_stride_ = attended_stride_ + 2 * padded(num_kv_heads_ * head_dim_);
  cache_layout_ = {model_.layers[0].key.format == Format::f32 ? Format::f32 : Format::f16,
                   int(model_.layers.size()) * num_kv_heads_, blocks_for(head_dim_)};
  cache_pages_ = std::make_shared<PagePool>(cache_layout_.page_bytes());
}

void Decoder::check(std::span<const ForwardInput> feeds, size_t num_logits, const Taps& taps) const {
  size_t num_rows = 0, num_wanted = 0;
  for (const ForwardInput& feed : feeds) {
    require(feed.cache && feed.cache->layout == cache_layout_, "the cache belongs to another model");
    for (const ForwardInput& other : feeds)
      require(&other == &feed || other.cache != feed.cache, "feed a cache once per call");
    require(!feed.tokens.empty() && feed.tokens.size() == feed.parents.size(), "each token needs a parent");
    for (const int token : feed.tokens) require(0 <= token && token < model_.embedding.num_outputs, "no such token");
    int previous = -1;
    for (const int index : feed.wanted) {
      require(previous < index && index < int(feed.tokens.size()), "wanted rows must ascend within the feed");
      previous = index;
    }
    num_rows += feed.tokens.size();
    num_wanted += feed.wanted.size();
  }
  require(0 < num_rows && num_rows <= kMaxRows, "too few or too many rows for one call");
  require(num_wanted * logits_stride() <= num_logits, "no room for the logits");
  for (const int tap : taps.indices) {
    require(0 <= tap && tap <= int(model_.layers.size()), "a tap must be from 0 to the number of layers");
  }
  require(num_rows * taps.indices.size() * width_ <= taps.hidden.size(), "no room for the hidden states");
}

void Decoder::lay_out(std::span<const ForwardInput> feeds) {
  rows_.clear();
  first_rows_.assign(1, 0);
  wanted_rows_.clear();
  branch_slots_.clear();
  int num_pages = 0;
  for (const ForwardInput& feed : feeds) {
    int slot = feed.cache->size();
    feed.cache->extend(feed.parents);
    for (const int index : feed.wanted) wanted_rows_.push_back(int(rows_.size()) + index);
    for (const int token : feed.tokens) {
      const int branch_begin = int(branch_slots_.size());
      feed.cache->append_branch(slot, branch_slots_);
      rows_.push_back({token, slot, feed.cache->position(slot), branch_begin, int(branch_slots_.size())});
      ++slot;
    }
    first_rows_.push_back(int(rows_.size()));
    num_pages = std::max(num_pages, blocks_for(slot));
  }
  num_rows_ = int(rows_.size());

  const std::pair<float**, size_t> buffers[] = {
      {&residual_, residual_stride_}, {&projected_, projected_stride_},
      {&attended_, attended_stride_}, {&inputs_, std::max(residual_stride_, attended_stride_)},
      {&angles_, padded(head_dim_)},  {&hidden_, padded(model_.layers[0].down.num_inputs)},
  };
  size_t floats_per_row = 0;
  for (const auto& buffer : buffers) floats_per_row += buffer.second;
  float* next = activations_.floats(floats_per_row * num_rows_);
  for (const auto& [buffer, stride] : buffers) *buffer = std::exchange(next, next + stride * num_rows_);
  const int num_sums = std::max({2 * num_rows_ * kBlock, padded(width_), kMaxQueries * padded(head_dim_)});
  const size_t num_scores = size_t(num_pages + 2 * blocks_for(head_dim_)) * kMaxQueries * kBlock;
  for (ThreadScratch& thread : threads_) {
    thread.floats = thread.sums.floats(num_sums);
    thread.attention_floats = thread.attention.floats(num_scores);
  }
}

// Queries that share a key-value head read it together, in runs short enough to give every thread some.
void Decoder::plan_attention(std::span<const ForwardInput> feeds) {
  const int group_size = num_heads_ / num_kv_heads_, num_pairs = int(feeds.size()) * num_kv_heads_;
  const int min_runs = (pool_->size() + num_pairs - 1) / num_pairs;
  query_runs_.clear();
  for (size_t feed = 0; feed < feeds.size(); ++feed) {
    const int begin = first_rows_[feed] * group_size, count = first_rows_[feed + 1] * group_size - begin;
    const int length = std::min(kMaxQueries, (count + min_runs - 1) / min_runs);
    for (int head = 0; head < num_kv_heads_; ++head) {
      for (int done = 0; done < count; done += length) {
        query_runs_.push_back({feeds[feed].cache, head, begin + done, begin + std::min(count, done + length)});
      }
    }
  }
}

void Decoder::score(std::span<const ForwardInput> feeds, std::span<float> logits, const Taps& taps) {
  const std::lock_guard lock(pool_->in_use);
  check(feeds, logits.size(), taps);
  std::vector<int> sizes;
  for (const ForwardInput& feed : feeds) sizes.push_back(feed.cache->size());
  try {
    lay_out(feeds);
    plan_attention(feeds);
  } catch (...) {
    for (size_t feed = 0; feed < feeds.size(); ++feed) feeds[feed].cache->trim(sizes[feed]);
    throw;
  }
  const FlushDenormals flush;
  forward(feeds, logits.data(), taps);
}

}  // namespace specrace
