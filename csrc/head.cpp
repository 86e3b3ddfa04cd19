#include "head.h"

namespace specrace {

void HeadLayers::run(std::span<const ForwardInput> inputs, Array hidden, Array attention_inputs, Array out) {
  const std::lock_guard lock(pool_->in_use);
  const auto [num_rows, num_outputs] = check_inputs(inputs);
  hidden.require_shape(num_rows, hidden_size_);
  out.require_shape(num_outputs, hidden_size_);
  (attention_inputs.data ? attention_inputs : hidden).require_shape(num_rows, attention(0).query.num_inputs);
  const auto run_layers = [&] {
    check_blocks();
    const Rows all = start_rows(borrows_cache_, [&](int index, float* row) {
      RmsNorm{}.run(work_.kernels, hidden.rows()[index], hidden_size_, row, padded(hidden_size_));
    });
    const Rows needed = all.subset(batch_.logits_rows);
    for (int index = 0; index < int(layers_.size()); ++index) {
      const Rows in = index == 0 && attention_inputs.data ? attention_inputs.rows() : all;
      run_layer(index, in, index + 1 < int(layers_.size()) ? all : needed);
    }
    for (int row = 0; row < needed.count; ++row) std::copy_n(needed[row], hidden_size_, out.rows()[row]);
  };
  if (!borrows_cache_) return run_pass(inputs, run_layers);
  const FlushDenormals flush;
  batch_.assign_as_readers(inputs);
  run_layers();
}

void HeadLayers::run_sublayer(std::span<const ForwardInput> inputs, int index, bool is_attention, Array rows,
                              Array out) {
  const std::lock_guard lock(pool_->in_use);
  require(!borrows_cache_, "layers that borrow a cache cannot write to it");
  require(0 <= index && index < int(layers_.size()), "there is no such layer");
  rows.require_shape(check_inputs(inputs).first, is_attention ? attention(index).query.num_inputs : hidden_size_);
  out.require_shape(rows.num_rows, hidden_size_);
  const Mlp* mlp = std::get_if<Mlp>(&layers_[index].feed_forward.block);
  require(mlp, "a layer with experts cannot run in halves");
  run_pass(inputs, [&] {
    check_blocks();
    const Rows sums = start_rows(0, [&](int, float* row) { std::fill_n(row, padded(hidden_size_), 0.f); });
    is_attention ? attention(index).run({}, rows.rows(), sums, batch_, work_) : mlp->run({}, rows.rows(), sums, work_);
    for (int row = 0; row < sums.count; ++row) std::copy_n(sums[row], hidden_size_, out.rows()[row]);
  });
}

void HeadLayers::check_blocks() const {
  for (int index = 0; index < int(layers_.size()); ++index) {
    if (!attention(index).sees_whole_block) continue;
    for (const Batch::Token& token : batch_.tokens) require(token.slot == token.position, "a block must be a chain");
  }
}

void HeadLayers::store(std::span<const ForwardInput> inputs, Array rows) {
  const std::lock_guard lock(pool_->in_use);
  require(!borrows_cache_, "layers that borrow a cache cannot write to it");
  rows.require_shape(check_inputs(inputs).first, attention(0).query.num_inputs);
  require(rows.num_columns == hidden_size_, "all layers must take the same rows");
  run_pass(inputs, [&] {
    start_rows(0, [](int, float*) {});
    for (int index = 0; index < int(layers_.size()); ++index) attention(index).run({}, rows.rows(), {}, batch_, work_);
  });
}

HeadLayers::HeadLayers(std::vector<Layer> layers, int hidden_size, const Kernels& kernels,
                       std::shared_ptr<ThreadPool> pool, const LayerStack* target)
    : LayerStack(std::move(layers), hidden_size, kernels, pool, target), borrows_cache_(target) {
  for (int index = 0; const Layer& layer : layers_) {
    require(std::holds_alternative<Attention>(layer.mixer) && !layer.per_layer_input, "a head has only attention");
    const bool may_differ = index == 0 && layer.mixer_norm.is_absent();
    require(attention(index++).query.num_inputs == hidden_size || may_differ, "a matrix has the wrong shape");
  }
}

void RowOperations::multiply(const Matrix& matrix, Array in, std::span<const int> panels, float scale, float cap,
                             Array out) {
  const std::lock_guard lock(pool_->in_use);
  require(0 < in.num_rows && in.num_rows <= kMaxRows, "there are too few or too many rows for one call");
  in.require_shape(out.num_rows, matrix.num_inputs);
  out.require_shape(in.num_rows, panels.size() * kBlock);
  for (const int panel : panels) require(0 <= panel && panel < matrix.num_panels(), "a panel is out of range");
  const FlushDenormals flush;
  const Inputs inputs = work_.inputs_for({&matrix}, in.rows());
  const double work = product_work(matrix, in.num_rows) * panels.size() / matrix.num_panels();
  work_.parallel_for({"logits", int(panels.size()), work, size_t(in.num_rows) * kBlock}, [&](int item, float* sums) {
    matrix.multiply(work_.kernels, panels[item], inputs.of(matrix), sums);
    if (scale != 1 || cap > 0) work_.kernels.scale_logits(sums, in.num_rows * kBlock, scale, cap);
    for (int row = 0; row < in.num_rows; ++row)
      std::copy_n(sums + row * kBlock, kBlock, out.rows()[row] + item * kBlock);
  });
}

void RowOperations::look_up(const Matrix& matrix, std::span<const int> outputs, float scale, Array out) {
  const std::lock_guard lock(pool_->in_use);
  out.require_shape(outputs.size(), padded(matrix.num_inputs));
  for (const int output : outputs) require(0 <= output && output < matrix.num_outputs, "a token id is out of range");
  const FlushDenormals flush;
  work_.parallel_for({"embedding", out.num_rows, 8 * kWorkPerFloat * out.num_rows * out.num_columns},
                     [&](int row, float*) {
                       matrix.unpack_row(work_.kernels, outputs[row], out.rows()[row]);
                       if (scale == 1) return;
                       for (float& value : std::span(out.rows()[row], out.num_columns)) value *= scale;
                     });
}

void RowOperations::add_feed_forward(const FeedForward& half, Array rows) {
  const std::lock_guard lock(pool_->in_use);
  require(0 < rows.num_rows && rows.num_rows <= kMaxRows, "there are too few or too many rows for one call");
  rows.require_shape(rows.num_rows, padded(work_.hidden_size));
  half.check(work_.hidden_size);
  const FlushDenormals flush;
  half.run(rows.rows(), work_);
}

void RowOperations::normalize(const RmsNorm& norm, Array in, Array out) const {
  norm.require_size(in.num_columns);
  out.require_shape(in.num_rows, in.num_columns);
  const FlushDenormals flush;
  for (int row = 0; row < in.num_rows; ++row) {
    norm.run(work_.kernels, in.rows()[row], in.num_columns, out.rows()[row], in.num_columns);
  }
}

void RowOperations::apply_silu(Array rows) const {
  rows.require_shape(rows.num_rows, padded(rows.num_columns));
  const FlushDenormals flush;
  const std::vector<float> ones(rows.num_columns, 1);
  for (int row = 0; row < rows.num_rows; ++row)
    work_.kernels.activate({}, rows.rows()[row], ones.data(), rows.num_columns);
}

}  // namespace specrace
