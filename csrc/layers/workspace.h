// What every block of the decoder works with: rows of activations, norms, threads and buffers.
#pragma once

#include <algorithm>

#include "layers/matrix.h"
#include "runtime/thread_pool.h"

namespace specrace {

// This is a view of fp32 activations, with a row for each token.
struct Rows {
  float* data;
  int stride, count;
  const int* indices = nullptr;  // If they are given, the view has only these rows of `data`.

  float* operator[](int row) const { return data + size_t(indices ? indices[row] : row) * stride; }
  Rows subset(const std::vector<int>& rows) const { return {data, stride, int(rows.size()), rows.data()}; }
};

// An extra cache line per row keeps rows from competing for the same cache sets when sizes are powers of two.
inline Rows rows_in(Scratch& scratch, int count, int size) {
  const int stride = padded(size) + 16;
  return {scratch.reserve(size_t(count) * stride), stride, count};
}

// A norm without weights copies its input.
struct RmsNorm {
  std::vector<float> weight;
  float epsilon = 0;

  // Writes `size` values, and then zeros up to `padded_size`.
  void run(const Kernels& kernels, const float* values, int size, float* result, int padded_size) const {
    if (weight.empty()) std::copy_n(values, size, result);
    else kernels.rms_norm(values, weight.data(), size, epsilon, result);
    std::fill(result + size, result + padded_size, 0.f);
  }
};

// These queries of one sequence share a key-value head, and are one work item of attention.
struct QueryRun {
  CachedHead cached;
  int kv_head, first, count;
};

// This holds all that changes during a forward pass. Its buffers only grow, so a steady decoder allocates nothing.
class Workspace {
 public:
  Workspace(const Kernels& kernels, ThreadPool& pool, int hidden_size)
      : kernels(kernels), pool_(pool), hidden_size_(hidden_size), per_thread_(pool.size()) {}

  int num_threads() const { return pool_.size(); }

  // Calls task(item, scratch) for each item, and waits for them all. Each thread's scratch has `num_floats` floats.
  template <class Task>
  void parallel_for(int num_items, size_t num_floats, const Task& task) {
    for (Scratch& each : per_thread_) each.reserve(num_floats);
    pool_.run(num_items, [&](int item, int thread) { task(item, per_thread_[thread].data()); });
  }

  // Normalises rows, and quantises them as the matrix needs. The result is valid until the next call.
  Activations inputs_for(const Matrix& matrix, Rows in, const RmsNorm& norm = {}) {
    const int size = padded(matrix.num_inputs);
    const Activations inputs{matrix.format, inputs_.reserve(size_t(in.count) * size), in.count};
    const auto prepare = [&](int row, float* values) {
      norm.run(kernels, in[row], matrix.num_inputs, values, size);
      kernels.quantize_activations(values, 0, size / kBlock, inputs, row);
    };
    // One thread finishes a few rows sooner than it could tell another about them.
    if (size_t(in.count) * hidden_size_ < 8192) {
      for (int row = 0; row < in.count; ++row) prepare(row, per_thread_[0].reserve(size));
    } else {
      parallel_for(in.count, size, prepare);
    }
    return inputs;
  }

  // Writes the products side by side, each padded to whole blocks.
  void store_products(std::initializer_list<const Matrix*> matrices, const Activations& inputs, Rows out) {
    int num_panels = 0;
    for (const Matrix* matrix : matrices) num_panels += matrix->num_panels();
    parallel_for(num_panels, out.count * kBlock, [&](int item, float* sums) {
      auto matrix = matrices.begin();
      int panel = item;
      for (; panel >= (*matrix)->num_panels(); ++matrix) panel -= (*matrix)->num_panels();
      (*matrix)->multiply(kernels, panel, inputs, sums);
      for (int row = 0; row < out.count; ++row) std::copy_n(sums + row * kBlock, kBlock, out[row] + item * kBlock);
    });
  }

  void add_product(const Matrix& matrix, const Activations& inputs, Rows out) {
    parallel_for(matrix.num_panels(), out.count * kBlock, [&](int panel, float* sums) {
      matrix.multiply(kernels, panel, inputs, sums);
      for (int row = 0; row < out.count; ++row) {
        float* totals = out[row] + panel * kBlock;
        for (int i = 0; i < kBlock; ++i) totals[i] += sums[row * kBlock + i];
      }
    });
  }

  const Kernels& kernels;
  std::vector<Scratch> rope_angles;  // [RoPE table][row][cosines, sines]
  Scratch temporary[2];              // These belong to the block that is running.
  std::vector<QueryRun> query_runs;

 private:
  ThreadPool& pool_;
  const int hidden_size_;
  std::vector<Scratch> per_thread_;
  Scratch inputs_;
};

}  // namespace specrace
