#include "decoder.h"

#include <algorithm>

#include "runtime/cpu.h"

namespace specrace {

constexpr int kMaxRows = 4096;  // This keeps every index into the activations within an int.

void Decoder::run(float* logits, const Taps& taps) {
  const int num_layers = int(model_.layers.size());
  const bool taps_output = std::count(taps.indices.begin(), taps.indices.end(), num_layers);
  const Rows hidden = embed(), needed = hidden.subset(batch_.logits_rows);
  for (int index = 0; index < num_layers; ++index) {
    const Layer& layer = model_.layers[index];
    // Once the last layer has stored every token's keys and values, only the rows that were asked for matter.
    const Rows out = index == num_layers - 1 && !taps_output ? needed : hidden;
    write_tap(taps, index, hidden);
    layer.attention.run(layer.attention_norm, hidden, out, batch_, work_);
    layer.mlp.run(layer.mlp_norm, out, out, work_);
  }
  write_tap(taps, num_layers, hidden, model_.final_norm);
  if (needed.count == 0) return;
  const Activations inputs = work_.inputs_for(model_.lm_head, needed, model_.final_norm);
  work_.store_products({&model_.lm_head}, inputs, {logits, logits_stride(), needed.count});
}

// Looks up the tokens' embeddings, and computes their RoPE angles in the same parallel job.
Rows Decoder::embed() {
  const Rows hidden = rows_in(residual_, int(batch_.tokens.size()), hidden_size_);
  for (size_t i = 0; i < ropes_.size(); ++i) work_.rope_angles[i].reserve(hidden.count * ropes_[i].size());
  work_.parallel_for(hidden.count, 0, [&](int row, float*) {
    const Batch::Token& token = batch_.tokens[row];
    work_.kernels.unpack(model_.embedding.panel(token.id / kBlock), token.id % kBlock, hidden[row]);
    for (size_t i = 0; i < ropes_.size(); ++i) {
      ropes_[i].write_angles(token.position, work_.rope_angles[i].data() + row * ropes_[i].size());
    }
  });
  return hidden;
}

void Decoder::write_tap(const Taps& taps, int tap, Rows hidden, const RmsNorm& norm) {
  for (size_t column = 0; column < taps.indices.size(); ++column) {
    if (taps.indices[column] != tap) continue;
    for (int row = 0; row < hidden.count; ++row) {
      float* result = &taps.hidden[(row * taps.indices.size() + column) * hidden_size_];
      norm.run(work_.kernels, hidden[row], hidden_size_, result, hidden_size_);
    }
  }
}

void Decoder::forward(std::span<const ForwardInput> inputs, std::span<float> logits, const Taps& taps) {
  const std::lock_guard lock(pool_->in_use);
  check(inputs, logits.size(), taps);
  try {
    batch_.assign(inputs);
    const FlushDenormals flush;
    run(logits.data(), taps);
  } catch (...) {
    batch_.roll_back();
    throw;
  }
}

void Decoder::check(std::span<const ForwardInput> inputs, size_t num_logits, const Taps& taps) const {
  size_t num_rows = 0, num_logits_rows = 0;
  for (const ForwardInput& input : inputs) {
    const auto& [cache, tokens, parents, logits_indices] = input;
    require(cache && cache->layout == cache_layout_, "the cache belongs to another model");
    for (const auto& other : inputs) require(&other == &input || other.cache != cache, "use a cache once per call");
    require(!tokens.empty() && tokens.size() == parents.size(), "an input needs tokens, and a parent for each");
    for (const int id : tokens) require(0 <= id && id < model_.embedding.num_outputs, "a token id is out of range");
    int previous = -1;
    for (const int index : logits_indices) {
      require(previous < index && index < int(tokens.size()), "logits indices must ascend within the input");
      previous = index;
    }
    num_rows += tokens.size();
    num_logits_rows += logits_indices.size();
  }
  require(0 < num_rows && num_rows <= kMaxRows, "there are too few or too many rows for one call");
  require(num_logits_rows * logits_stride() <= num_logits, "the array for the logits is too small");
  for (const int tap : taps.indices) {
    require(0 <= tap && tap <= int(model_.layers.size()), "a tap must be from 0 to the number of layers");
  }
  require(num_rows * taps.indices.size() * hidden_size_ <= taps.hidden.size(), "the array for the taps is too small");
}

Decoder::Decoder(Model model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool)
    : model_(std::move(model)),
      hidden_size_(model_.embedding.num_inputs),
      pool_(pool),
      work_(kernels, *pool, hidden_size_) {
  const auto check_norm = [&](const RmsNorm& norm) {
    require(int(norm.weight.size()) == hidden_size_, "a norm has the wrong size");
  };
  require(!model_.layers.empty(), "a model needs at least one layer");
  model_.lm_head.require_shape(model_.lm_head.num_outputs, hidden_size_);
  check_norm(model_.final_norm);
  cache_layout_->format = model_.layers[0].attention.key.format == Format::f32 ? Format::f32 : Format::f16;
  for (auto& [attention_norm, attention, mlp_norm, mlp] : model_.layers) {
    check_norm(attention_norm);
    attention.check(hidden_size_);
    check_norm(mlp_norm);
    mlp.check(hidden_size_);
    attention.first_cache_head = cache_layout_->add_heads(attention.num_kv_heads(), attention.head_dim);
    attention.rope_index = int(std::find(ropes_.begin(), ropes_.end(), attention.rope) - ropes_.begin());
    if (attention.rope_index == int(ropes_.size())) ropes_.push_back(attention.rope);
  }
  work_.rope_angles.resize(ropes_.size());
  cache_pages_ = std::make_shared<PagePool>(cache_layout_->page_bytes);
}

}  // namespace specrace
