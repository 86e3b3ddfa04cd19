// The activations that pass between blocks: rows of floats, their norms, and their forms as the inputs of products.
#pragma once

#include <algorithm>
#include <optional>

#include "layers/matrix.h"

namespace specrace {

// A view of fp32 activations, with a row for each token.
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

// Matrices that share their inputs. A null stands for one that the block lacks, and the first is never null.
using Matrices = std::initializer_list<const Matrix*>;

template <class T>
const T* or_null(const std::optional<T>& part) {
  return part ? &*part : nullptr;
}

// The inputs of some matrices, once in each form that their formats take.
struct Inputs {
  static constexpr int kMaxForms = 4;  // f32, f16, bf16 and int8
  Activations forms[kMaxForms] = {};
  int num_forms = 0;

  const Activations* find(Format format) const {
    const auto serves = [&](const Activations& form) { return take_same_activations(form.format, format); };
    return std::find_if(forms, forms + num_forms, serves);
  }
  const Activations& of(const Matrix& matrix) const { return *find(matrix.format); }
};

}  // namespace specrace
