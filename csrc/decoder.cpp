#include "decoder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu.h"
#include "rotary.h"

namespace specrace {

constexpr int kMaxHeadDim = 512;
constexpr int kMaxRows = 4096;  // keeps every index into the activations within an int

void Decoder::forward(std::span<const Feed> feeds, float* logits) {
  embed();
  int first_head = 0;
  for (const Layer& layer : model_.layers) {
    project(layer, normalized(layer.attention_norm, layer.query.format));
    remember(layer, first_head, feeds);
    attend(layer, first_head);
    if (&layer == &model_.layers.back()) drop_unwanted_rows();  // they have left their keys and values
    if (num_rows_ == 0) return;
    add_to_residual(layer.output, encoded_attention(layer.output.format));
    add_to_residual(layer.down, gated(layer, normalized(layer.network_norm, layer.gate.format)));
    first_head += num_kv_heads_;
  }
  const Inputs inputs = normalized(model_.final_norm, model_.head.format);
  pool_->run(model_.head.num_panels(), [&](int panel, int thread) {
    store_panel(model_.head, panel, inputs, logits, logits_stride(), thread);
  });
}

// A few rows are done sooner than another thread could be told about them.
template <class Task>
void Decoder::for_each_row(const Task& task) {
  if (num_rows_ * width_ >= 8192) return pool_->run(num_rows_, task);
  for (int row = 0; row < num_rows_; ++row) task(row, 0);
}

void Decoder::embed() {
  pool_->run(num_rows_, [&](int row, int) {
    const int token = rows_[row].token;
    kernels_.unpack(model_.embedding.panel(token / kBlock), token % kBlock, residual_ + row * residual_stride_);
    float* angles = angles_ + row * head_dim_;
    for (int i = 0; i < head_dim_ / 2; ++i) {
      const auto [cosine, sine] = cosine_sine(float(rows_[row].position) * model_.frequencies[i]);
      angles[i] = float(cosine) * model_.rotary_scale;
      angles[i + head_dim_ / 2] = float(sine) * model_.rotary_scale;
    }
  });
}

Inputs Decoder::normalized(const std::vector<float>& gains, Format format) {
  const Inputs inputs{format, reinterpret_cast<std::byte*>(inputs_), num_rows_};
  for_each_row([&](int row, int thread) {
    float* values = threads_[thread].floats;
    kernels_.normalize(residual_ + row * residual_stride_, gains.data(), width_, model_.norm_epsilon, values);
    std::fill(values + width_, values + padded(width_), 0.f);
    kernels_.encode(values, 0, blocks_for(width_), inputs, row);
  });
  return inputs;
}

void Decoder::store_panel(const Matrix& matrix, int panel, const Inputs& inputs, float* result, int stride, int thread) {
  float* sums = threads_[thread].floats;
  matrix.multiply(kernels_, panel, inputs, sums);
  for (int row = 0; row < num_rows_; ++row) {
    std::copy_n(sums + row * kBlock, kBlock, result + size_t(row) * stride + panel * kBlock);
  }
}

void Decoder::project(const Layer& layer, const Inputs& inputs) {
  const int keys_at = layer.query.num_panels(), values_at = keys_at + layer.key.num_panels();
  pool_->run(values_at + layer.value.num_panels(), [&](int panel, int thread) {
    const Matrix& matrix = panel < keys_at ? layer.query : panel < values_at ? layer.key : layer.value;
    const int first = panel < keys_at ? 0 : panel < values_at ? keys_at : values_at;
    store_panel(matrix, panel - first, inputs, projected_ + first * kBlock, projected_stride_, thread);
  });
}

// Copies a head out of the projections, pads it to whole blocks, and normalises it if the model does.
static void take_head(const Kernels& kernels, const float* head, int size, const std::vector<float>& gains,
                      float epsilon, float* result) {
  std::fill(std::copy_n(head, size, result), result + padded(size), 0.f);
  if (!gains.empty()) kernels.normalize(result, gains.data(), size, epsilon, result);
}

void Decoder::remember(const Layer& layer, int first_head, std::span<const Feed> feeds) {
  const int keys_at = padded(layer.query.num_outputs), values_at = keys_at + padded(layer.key.num_outputs);
  pool_->run(int(feeds.size()) * num_kv_heads_, [&](int item, int) {
    const int feed = item / num_kv_heads_, head = item % num_kv_heads_;
    const CachedHead cached = feeds[feed].cache->head(first_head + head);
    alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
    for (int row = first_rows_[feed]; row < first_rows_[feed + 1]; ++row) {
      const float* heads = projected_ + row * projected_stride_ + head * head_dim_;
      const float* angles = angles_ + row * head_dim_;
      take_head(kernels_, heads + keys_at, head_dim_, layer.key_norm, model_.norm_epsilon, key);
      take_head(kernels_, heads + values_at, head_dim_, {}, 0, value);
      kernels_.rotate(key, angles, angles + head_dim_ / 2, head_dim_, 1);
      kernels_.remember(cached, rows_[row].slot, key, value);
    }
  });
}

void Decoder::attend(const Layer& layer, int first_head) {
  const int group_size = num_heads_ / num_kv_heads_;
  const float scale = 1 / std::sqrt(float(head_dim_));
  pool_->run(int(query_runs_.size()), [&](int item, int thread) {
    const QueryRun& run = query_runs_[item];
    Query queries[kMaxQueries];
    for (int index = run.begin; index < run.end; ++index) {
      const int row = index / group_size, offset = (run.head * group_size + index % group_size) * head_dim_;
      float* vector = threads_[thread].floats + (index - run.begin) * padded(head_dim_);
      const float* angles = angles_ + row * head_dim_;
      take_head(kernels_, projected_ + row * projected_stride_ + offset, head_dim_, layer.query_norm,
                model_.norm_epsilon, vector);
      kernels_.rotate(vector, angles, angles + head_dim_ / 2, head_dim_, scale);
      const Row& at = rows_[row];
      const Sight sight{std::max(0, at.position + 1 - layer.window), at.position + 1 - (at.branch_end - at.branch_begin),
                        at.position, branch_slots_.data() + at.branch_begin};
      queries[index - run.begin] = {vector, attended_ + row * attended_stride_ + offset, sight};
    }
    kernels_.attend(run.cache->head(first_head + run.head), queries, run.end - run.begin, head_dim_,
                    threads_[thread].attention_floats);
  });
}

void Decoder::drop_unwanted_rows() {
  num_rows_ = int(wanted_rows_.size());
  for (int row = 0; row < num_rows_; ++row) {
    const int from = wanted_rows_[row];
    if (from == row) continue;
    std::copy_n(residual_ + from * residual_stride_, residual_stride_, residual_ + row * residual_stride_);
    std::copy_n(attended_ + from * attended_stride_, attended_stride_, attended_ + row * attended_stride_);
  }
}

Inputs Decoder::encoded_attention(Format format) {
  const Inputs inputs{format, reinterpret_cast<std::byte*>(inputs_), num_rows_};
  const int size = num_heads_ * head_dim_;
  for_each_row([&](int row, int) {
    float* values = attended_ + row * attended_stride_;
    std::fill(values + size, values + padded(size), 0.f);
    kernels_.encode(values, 0, blocks_for(size), inputs, row);
  });
  return inputs;
}

// A panel of `gate` and `up` yields exactly one block of the inputs of `down`.
Inputs Decoder::gated(const Layer& layer, const Inputs& inputs) {
  const Inputs hidden{layer.down.format, reinterpret_cast<std::byte*>(hidden_), num_rows_};
  pool_->run(layer.gate.num_panels(), [&](int panel, int thread) {
    float *gates = threads_[thread].floats, *ups = gates + num_rows_ * kBlock;
    layer.gate.multiply(kernels_, panel, inputs, gates);
    layer.up.multiply(kernels_, panel, inputs, ups);
    kernels_.swiglu(gates, ups, num_rows_ * kBlock);
    for (int row = 0; row < num_rows_; ++row) kernels_.encode(gates + row * kBlock, panel, 1, hidden, row);
  });
  return hidden;
}

void Decoder::add_to_residual(const Matrix& matrix, const Inputs& inputs) {
  pool_->run(matrix.num_panels(), [&](int panel, int thread) {
    float* sums = threads_[thread].floats;
    matrix.multiply(kernels_, panel, inputs, sums);
    for (int row = 0; row < num_rows_; ++row) {
      float* residual = residual_ + row * residual_stride_ + panel * kBlock;
      for (int i = 0; i < kBlock; ++i) residual[i] += sums[row * kBlock + i];
    }
  });
}

// Everything from here on prepares a call: it checks the arguments and sizes the buffers.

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
    require(int(layer.attention_norm.size()) == width_ && int(layer.network_norm.size()) == width_, "norm size");
    for (const auto* gains : {&layer.query_norm, &layer.key_norm}) {
      require(gains->empty() || int(gains->size()) == head_dim_, "head norm size");
    }
    require(layer.key.format == layer.query.format && layer.value.format == layer.query.format &&
                layer.up.format == layer.gate.format,
            "matrices that share inputs must share a format");
    require(layer.window > 0, "a window must hold the token itself");
  }
  // An extra cache line keeps rows from competing for the same cache sets when widths are powers of two.
  constexpr int kSkew = 16;
  residual_stride_ = padded(width_) + kSkew;
  attended_stride_ = padded(num_heads_ * head_dim_) + kSkew;
  projected_stride_ = attended_stride_ + 2 * padded(num_kv_heads_ * head_dim_);
  cache_layout_ = {model_.layers[0].key.format == Format::f32 ? Format::f32 : Format::f16,
                   int(model_.layers.size()) * num_kv_heads_, blocks_for(head_dim_)};
}

void Decoder::check(std::span<const Feed> feeds, size_t num_logits) const {
  size_t num_rows = 0, num_wanted = 0;
  for (const Feed& feed : feeds) {
    require(feed.cache && feed.cache->layout == cache_layout_, "the cache belongs to another model");
    for (const Feed& other : feeds) require(&other == &feed || other.cache != feed.cache, "feed a cache once per call");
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
}

void Decoder::lay_out(std::span<const Feed> feeds) {
  rows_.clear();
  first_rows_.assign(1, 0);
  wanted_rows_.clear();
  branch_slots_.clear();
  int num_pages = 0;
  for (const Feed& feed : feeds) {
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
  for (ThreadScratch& thread : threads_) {
    thread.floats = thread.sums.floats(std::max({2 * num_rows_ * kBlock, padded(width_), kMaxQueries * padded(head_dim_)}));
    thread.attention_floats = thread.attention.floats(size_t(num_pages + 2 * blocks_for(head_dim_)) * kMaxQueries * kBlock);
  }
}

// Queries that share a key-value head read it together, in runs short enough to give every thread some.
void Decoder::plan_attention(std::span<const Feed> feeds) {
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

void Decoder::score(std::span<const Feed> feeds, std::span<float> logits) {
  const std::lock_guard lock(pool_->turn);
  check(feeds, logits.size());
  std::vector<int> sizes;
  for (const Feed& feed : feeds) sizes.push_back(feed.cache->size());
  try {
    lay_out(feeds);
    plan_attention(feeds);
  } catch (...) {
    for (size_t feed = 0; feed < feeds.size(); ++feed) feeds[feed].cache->trim(sizes[feed]);
    throw;
  }
  const FlushDenormals flush;
  forward(feeds, logits.data());
}

}  // namespace specrace
