// The forward pass of a decoder-only transformer: RMS norm, rotary grouped-query attention and a SwiGLU network.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cache/kv_cache.h"
#include "layers/matrix.h"
#include "runtime/thread_pool.h"

namespace specrace {

constexpr int kMaxHeadDim = 512;

struct Layer {
  std::vector<float> attention_norm;
  Matrix query, key, value;
  std::vector<float> query_norm, key_norm;  // per head; both may be empty
  Matrix output;
  std::vector<float> mlp_norm;
  Matrix gate, up, down;
  int window;  // how many positions a token sees, its own included
};

struct Model {
  Matrix embedding;
  std::vector<Layer> layers;
  std::vector<float> final_norm;
  Matrix head;
  std::vector<float> frequencies;  // rotary; one per pair of a head's dimensions
  float rotary_scale, norm_epsilon;
};

// New tokens for one sequence. They take the cache's next slots.
struct ForwardInput {
  KvCache* cache;
  std::vector<int> tokens;
  std::vector<int> parents;  // slots
  std::vector<int> wanted;   // indexes of the tokens whose logits are needed, ascending
};

// The hidden states to hand back. Tap i is the input of layer i, and the last tap is the output of the final norm.
struct Taps {
  std::span<const int> indices;
  std::span<float> hidden;  // [input token][tap][hidden_size]
};

class Decoder {
 public:
  Decoder(Model model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool);

  KvCache new_cache() const { return KvCache(cache_layout_, cache_pages_); }
  size_t cache_bytes_per_token() const { return cache_layout_.page_bytes() / kBlock; }
  int logits_stride() const { return padded(model_.head.num_outputs); }

  // Writes a row of logits per wanted token, logits_stride() apart. If it throws, the caches are as they were.
  void score(std::span<const ForwardInput> feeds, std::span<float> logits, const Taps& taps = {});

 private:
  struct Row {
    int token, slot, position;
    int branch_begin, branch_end;  // in branch_slots_
  };
  // Some queries of one sequence that share a key-value head. They count by row, then by head within the group.
  struct QueryRun {
    const KvCache* cache;
    int head, begin, end;
  };
  struct ThreadScratch {
    Scratch sums, attention;
    float* floats;  // of `sums`
    float* attention_floats;
  };

  void check(std::span<const ForwardInput> feeds, size_t num_logits, const Taps& taps) const;
  void lay_out(std::span<const ForwardInput> feeds);
  void plan_attention(std::span<const ForwardInput> feeds);
  void forward(std::span<const ForwardInput> feeds, float* logits, const Taps& taps);

  void embed();
  void project(const Layer& layer, const Activations& inputs);
  void store_kv(const Layer& layer, int first_head, std::span<const ForwardInput> feeds);
  void attend(const Layer& layer, int first_head);
  void write_tap(const Taps& taps, int tap);
  void drop_unwanted_rows();
  Activations normalized(const std::vector<float>& weight, Format format);
  Activations encoded_attention(Format format);
  Activations gated(const Layer& layer, const Activations& inputs);
  void add_to_residual(const Matrix& matrix, const Activations& inputs);
  void store_panel(const Matrix& matrix, int panel, const Activations& inputs, float* result, int stride, int thread);
  template <class Task>
  void for_each_row(const Task& task);

  const Model model_;
  const Kernels& kernels_;
  const std::shared_ptr<ThreadPool> pool_;
  int width_, head_dim_, num_heads_, num_kv_heads_;
  int residual_stride_, attended_stride_, projected_stride_;
  CacheLayout cache_layout_;
  std::shared_ptr<PagePool> cache_pages_;

  // The call in progress.
  int num_rows_ = 0;
  std::vector<Row> rows_;
  std::vector<int> first_rows_, wanted_rows_, branch_slots_;
  std::vector<QueryRun> query_runs_;
  std::vector<ThreadScratch> threads_;
  Scratch activations_;
  float* residual_;   // [row][width]
  float* angles_;     // [row][cosines, sines]
  float* projected_;  // [row][queries, keys, values]
  float* attended_;   // [row][head][head_dim]
  float* inputs_;     // Activations of any product but `down`
  float* hidden_;     // Activations of `down`
};

}  // namespace specrace
