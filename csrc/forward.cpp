// The forward pass itself. decoder.cpp has checked the arguments and sized the buffers.
#include <algorithm>
#include <cmath>

#include "decoder.h"
#include "layers/rope.h"

namespace specrace {

void Decoder::forward(std::span<const ForwardInput> feeds, float* logits, const Taps& taps) {
  const int num_layers = int(model_.layers.size());
  const bool taps_output = std::count(taps.indices.begin(), taps.indices.end(), num_layers);
  embed();
  int first_head = 0;
  for (const Layer& layer : model_.layers) {
    write_tap(taps, int(&layer - model_.layers.data()));
    project(layer, normalized(layer.attention_norm, layer.query.format));
    store_kv(layer, first_head, feeds);
    attend(layer, first_head);
    if (&layer == &model_.layers.back() && !taps_output) drop_unwanted_rows();  // their keys are stored
    if (num_rows_ == 0) return;
    add_to_residual(layer.output, encoded_attention(layer.output.format));
    add_to_residual(layer.down, gated(layer, normalized(layer.mlp_norm, layer.gate.format)));
    first_head += num_kv_heads_;
  }
  if (taps_output) {
    write_tap(taps, num_layers);
    drop_unwanted_rows();
    if (num_rows_ == 0) return;
  }
  const Activations inputs = normalized(model_.final_norm, model_.head.format);
  pool_->run(model_.head.num_panels(),
             [&](int panel, int thread) { store_panel(model_.head, panel, inputs, logits, logits_stride(), thread); });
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

Activations Decoder::normalized(const std::vector<float>& weight, Format format) {
  const Activations inputs{format, reinterpret_cast<std::byte*>(inputs_), num_rows_};
  for_each_row([&](int row, int thread) {
    float* values = threads_[thread].floats;
    kernels_.rms_norm(residual_ + row * residual_stride_, weight.data(), width_, model_.norm_epsilon, values);
    std::fill(values + width_, values + padded(width_), 0.f);
    kernels_.quantize_activations(values, 0, blocks_for(width_), inputs, row);
  });
  return inputs;
}

void Decoder::store_panel(const Matrix& matrix, int panel, const Activations& inputs, float* result, int stride,
                          int thread) {
  float* sums = threads_[thread].floats;
  matrix.multiply(kernels_, panel, inputs, sums);
  for (int row = 0; row < num_rows_; ++row) {
    std::copy_n(sums + row * kBlock, kBlock, result + size_t(row) * stride + panel * kBlock);
  }
}

void Decoder::project(const Layer& layer, const Activations& inputs) {
  const int keys_at = layer.query.num_panels(), values_at = keys_at + layer.key.num_panels();
  pool_->run(values_at + layer.value.num_panels(), [&](int panel, int thread) {
    const Matrix& matrix = panel < keys_at ? layer.query : panel < values_at ? layer.key : layer.value;
    const int first = panel < keys_at ? 0 : panel < values_at ? keys_at : values_at;
    store_panel(matrix, panel - first, inputs, projected_ + first * kBlock, projected_stride_, thread);
  });
}

// Copies a head out of the projections, pads it to whole blocks, and normalises it if the model does.
static void take_head(const Kernels& kernels, const float* head, int size, const std::vector<float>& weight,
                      float epsilon, float* result) {
  std::fill(std::copy_n(head, size, result), result + padded(size), 0.f);
  if (!weight.empty()) kernels.rms_norm(result, weight.data(), size, epsilon, result);
}

void Decoder::store_kv(const Layer& layer, int first_head, std::span<const ForwardInput> feeds) {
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
      kernels_.apply_rope(key, angles, angles + head_dim_ / 2, head_dim_, 1);
      kernels_.store_kv(cached, rows_[row].slot, key, value);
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
      kernels_.apply_rope(vector, angles, angles + head_dim_ / 2, head_dim_, scale);
      const Row& at = rows_[row];
      const int first = std::max(0, at.position + 1 - layer.window), depth = at.branch_end - at.branch_begin;
      const AttentionSpan span{first, at.position + 1 - depth, at.position, branch_slots_.data() + at.branch_begin};
      queries[index - run.begin] = {vector, attended_ + row * attended_stride_ + offset, span};
    }
    kernels_.attend(run.cache->head(first_head + run.head), queries, run.end - run.begin, head_dim_,
                    threads_[thread].attention_floats);
  });
}

void Decoder::write_tap(const Taps& taps, int tap) {
  for (size_t column = 0; column < taps.indices.size(); ++column) {
    if (taps.indices[column] != tap) continue;
    for_each_row([&](int row, int) {
      const float* values = residual_ + row * residual_stride_;
      float* result = &taps.hidden[(row * taps.indices.size() + column) * width_];
      if (tap < int(model_.layers.size())) {
        std::copy_n(values, width_, result);
      } else {
        kernels_.rms_norm(values, model_.final_norm.data(), width_, model_.norm_epsilon, result);
      }
    });
  }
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

Activations Decoder::encoded_attention(Format format) {
  const Activations inputs{format, reinterpret_cast<std::byte*>(inputs_), num_rows_};
  const int size = num_heads_ * head_dim_;
  for_each_row([&](int row, int) {
    float* values = attended_ + row * attended_stride_;
    std::fill(values + size, values + padded(size), 0.f);
    kernels_.quantize_activations(values, 0, blocks_for(size), inputs, row);
  });
  return inputs;
}

// A panel of `gate` and `up` yields exactly one block of the inputs of `down`.
Activations Decoder::gated(const Layer& layer, const Activations& inputs) {
  const Activations hidden{layer.down.format, reinterpret_cast<std::byte*>(hidden_), num_rows_};
  pool_->run(layer.gate.num_panels(), [&](int panel, int thread) {
    float *gates = threads_[thread].floats, *ups = gates + num_rows_ * kBlock;
    layer.gate.multiply(kernels_, panel, inputs, gates);
    layer.up.multiply(kernels_, panel, inputs, ups);
    kernels_.swiglu(gates, ups, num_rows_ * kBlock);
    for (int row = 0; row < num_rows_; ++row)
      kernels_.quantize_activations(gates + row * kBlock, panel, 1, hidden, row);
  });
  return hidden;
}

void Decoder::add_to_residual(const Matrix& matrix, const Activations& inputs) {
  pool_->run(matrix.num_panels(), [&](int panel, int thread) {
    float* sums = threads_[thread].floats;
    matrix.multiply(kernels_, panel, inputs, sums);
    for (int row = 0; row < num_rows_; ++row) {
      float* residual = residual_ + row * residual_stride_ + panel * kBlock;
      for (int i = 0; i < kBlock; ++i) residual[i] += sums[row * kBlock + i];
    }
  });
}

}  // namespace specrace
