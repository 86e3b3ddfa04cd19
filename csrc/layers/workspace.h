// What every block of the decoder works with: rows of activations, norms, threads and buffers.
#pragma once

#include <algorithm>
#include <optional>

#include "layers/matrix.h"
#include "runtime/thread_pool.h"

namespace specrace {

constexpr int kMaxRows = 4096;  // This keeps every index into the activations within an int.

// This is a view of fp32 activations, with a row for each token.
struct Rows {
  float* data;
  int stride, count;
  const int* indices = nullptr;  // If they are given, the view has only these ascending rows of `data`.

  int index(int row) const { return indices ? indices[row] : row; }
  float* operator[](int row) const { return at(index(row)); }
  float* at(int index) const { return data + size_t(index) * stride; }
  Rows subset(const std::vector<int>& rows) const { return {data, stride, int(rows.size()), rows.data()}; }
};

// An extra cache line per row keeps rows from competing for the same cache sets when sizes are powers of two.
inline Rows rows_in(Scratch& scratch, int count, int size) {
  const int stride = padded(size) + 16;
  return {scratch.reserve(size_t(count) * stride), stride, count};
}

// Returns new rows for the same tokens as `other`, which must have some.
inline Rows rows_like(Rows other, Scratch& scratch, int size) {
  const Rows all = rows_in(scratch, other.index(other.count - 1) + 1, size);
  return {all.data, all.stride, other.count, other.indices};
}

// A norm without weights copies its input.
struct RmsNorm {
  std::vector<float> weight;
  float epsilon = 0;

  bool is_absent() const { return weight.empty(); }
  void require_size(int size) const { require(int(weight.size()) == size, "a norm has the wrong size"); }
  void require_size_if_present(int size) const { require_size(is_absent() ? 0 : size); }

  // Writes `size` values, and then zeros up to `padded_size`.
  void run(const Kernels& kernels, const float* values, int size, float* result, int padded_size) const {
    if (is_absent()) std::copy_n(values, size, result);
    else kernels.rms_norm(values, weight.data(), size, epsilon, result);
    std::fill(result + size, result + padded_size, 0.f);
  }
};

// These matrices share their inputs. A null stands for one that the block lacks, and the first is never null.
using Matrices = std::initializer_list<const Matrix*>;

template <class T>
const T* or_null(const std::optional<T>& part) {
  return part ? &*part : nullptr;
}

// These are the inputs of some matrices, once in each form that their formats take.
struct Inputs {
  static constexpr int kMaxForms = 4;  // f32, f16, bf16 and int8
  Activations forms[kMaxForms];
  int num_forms = 0;

  const Activations* find(Format format) const {
    const auto serves = [&](const Activations& form) { return take_same_activations(form.format, format); };
    return std::find_if(forms, forms + num_forms, serves);
  }
  const Activations& of(const Matrix& matrix) const { return *find(matrix.format); }
};

// This holds the buffers of a forward pass. They only grow.
class Workspace {
 public:
  Workspace(const Kernels& kernels, ThreadPool& pool, int hidden_size)
      : kernels(kernels), hidden_size(hidden_size), pool_(pool), per_thread_(pool.size()) {}

  int num_threads() const { return pool_.size(); }

  // Calls task(item, scratch) for each item, and waits for them all. Each thread's scratch has `num_floats` floats.
  template <class Task>
  void parallel_for(int num_items, size_t num_floats, const Task& task) {
    for (Scratch& each : per_thread_) each.reserve(num_floats);
    pool_.run(num_items, [&](int item, int thread) { task(item, per_thread_[thread].data()); });
  }

  // This is `parallel_for` for light work on rows. One thread finishes a few sooner than it could tell another.
  template <class Task>
  void for_each_row(int num_rows, size_t num_floats, const Task& task) {
    if (size_t(num_rows) * hidden_size >= 8192) return parallel_for(num_rows, num_floats, task);
    for (int row = 0; row < num_rows; ++row) task(row, per_thread_[0].reserve(num_floats));
  }

  // Normalises rows, and quantises them as the matrices need. The result is valid until the next call.
  Inputs inputs_for(Matrices matrices, Rows in, const RmsNorm& norm = {}) {
    const int num_inputs = (*matrices.begin())->num_inputs, size = padded(num_inputs);
    Inputs inputs;
    for (const Matrix* matrix : matrices) {
      if (!matrix || inputs.find(matrix->format) != inputs.forms + inputs.num_forms) continue;
      float* data = inputs_[inputs.num_forms].reserve(size_t(in.count) * size);
      inputs.forms[inputs.num_forms++] = {matrix->format, data, in.count};
    }
    for_each_row(in.count, size, [&](int row, float* values) {
      norm.run(kernels, in[row], num_inputs, values, size);
      for (int i = 0; i < inputs.num_forms; ++i) {
        kernels.quantize_activations(values, 0, size / kBlock, inputs.forms[i], row);
      }
    });
    return inputs;
  }

  // Writes the products side by side, each padded to whole blocks.
  void store_products(Matrices matrices, const Inputs& inputs, Rows out) {
    const auto panels_of = [](const Matrix* matrix) { return matrix ? matrix->num_panels() : 0; };
    int num_panels = 0;
    for (const Matrix* matrix : matrices) num_panels += panels_of(matrix);
    parallel_for(num_panels, out.count * kBlock, [&](int item, float* sums) {
      auto matrix = matrices.begin();
      int panel = item;
      for (; panel >= panels_of(*matrix); ++matrix) panel -= panels_of(*matrix);
      (*matrix)->multiply(kernels, panel, inputs.of(**matrix), sums);
      for (int row = 0; row < out.count; ++row) std::copy_n(sums + row * kBlock, kBlock, out[row] + item * kBlock);
    });
  }
  void store_products(Matrices matrices, Rows in, const RmsNorm& norm, Rows out) {
    store_products(matrices, inputs_for(matrices, in, norm), out);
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
  // `in` needs a row for each token of `out`, and may have others.
  void add_product(const Matrix& matrix, Rows in, Rows out) {
    add_product(matrix, inputs_for({&matrix}, {in.data, in.stride, out.count, out.indices}).of(matrix), out);
  }

  // Adds scale * norm(x) to `out`, where block(rows) adds x to the rows that it is given.
  template <class Block>
  void add_normed(const RmsNorm& norm, float scale, Rows out, Scratch& scratch, const Block& block) {
    if (out.count == 0 || (norm.is_absent() && scale == 1)) return block(out);
    const int size = padded(hidden_size);
    const Rows result = rows_like(out, scratch, size);
    for_each_row(out.count, 0, [&](int row, float*) { std::fill_n(result[row], size, 0.f); });
    block(result);
    for_each_row(out.count, size, [&](int row, float* normed) {
      norm.run(kernels, result[row], hidden_size, normed, size);
      kernels.add_scaled(out[row], normed, size, scale);
    });
  }

  const Kernels& kernels;
  const int hidden_size;
  std::vector<Scratch> rope_angles;   // [RoPE table][row][cosines, sines]
  Scratch temporary[2];               // These belong to the block that is running.
  Scratch block_output, part_output;  // These are for `add_normed`, around a block and around a part of one.

 private:
  ThreadPool& pool_;
  std::vector<Scratch> per_thread_;
  Scratch inputs_[Inputs::kMaxForms];
};

}  // namespace specrace
