#include "decoder.h"

#include <algorithm>

#include "runtime/cpu.h"

namespace specrace {

constexpr int kMaxRows = 4096;  // This keeps every index into the activations within an int.

void Decoder::run(float* logits, const Taps& taps) {
  const int num_layers = int(model_.layers.size());
  const Rows hidden = embed(), needed = hidden.subset(batch_.logits_rows);
  const auto& per_layer = model_.per_layer_embedding;
  const Rows per_layer_vectors = per_layer ? per_layer->run(hidden, batch_, per_layer_vectors_, work_) : Rows{};
  // Once every token has reached the cache and the taps, only the rows whose logits were asked for matter.
  int last_for_all = last_caching_layer_;
  for (const int tap : taps.indices) last_for_all = std::max(last_for_all, tap);
  for (int index = 0; index < num_layers; ++index) {
    write_tap(taps, index, hidden);
    const Rows in = index <= last_for_all ? hidden : needed, out = index < last_for_all ? hidden : needed;
    if (in.count > 0) run_layer(index, in, out, per_layer_vectors);
  }
  write_tap(taps, num_layers, hidden, model_.final_norm);
  if (needed.count > 0) write_logits(needed, logits);
}

// Looks up the tokens' embeddings, and computes their RoPE angles in the same parallel job.
Rows Decoder::embed() {
  const Rows hidden = rows_in(residual_, int(batch_.tokens.size()), hidden_size_);
  for (size_t i = 0; i < ropes_.size(); ++i) work_.rope_angles[i].reserve(hidden.count * ropes_[i].size());
  work_.parallel_for(hidden.count, 0, [&](int row, float*) {
    const Batch::Token& token = batch_.tokens[row];
    model_.embedding.unpack_row(work_.kernels, token.id, hidden[row]);
    for (float& value : std::span(hidden[row], hidden_size_)) value *= model_.embedding_scale;
    for (size_t i = 0; i < ropes_.size(); ++i) {
      ropes_[i].write_angles(token.position, work_.rope_angles[i].data() + row * ropes_[i].size());
    }
  });
  return hidden;
}

// The mixer takes in the rows of `in`. Only those of `out`, which is `in` or a subset of it, get the layer's output.
void Decoder::run_layer(int index, Rows in, Rows out, Rows per_layer_vectors) {
  const Layer& layer = model_.layers[index];
  work_.add_normed(layer.mixer_output_norm, layer.residual_scale, out, work_.block_output, [&](Rows to) {
    std::visit([&](const auto& block) { block.run(layer.mixer_norm, in, to, batch_, work_); }, layer.mixer);
  });
  if (out.count == 0) return;
  work_.add_normed(layer.feed_forward_output_norm, layer.residual_scale, out, work_.block_output, [&](Rows to) {
    std::visit([&](const auto& block) { block.run(layer.feed_forward_norm, out, to, work_); }, layer.feed_forward);
  });
  if (layer.per_layer_input) layer.per_layer_input->run(per_layer_vectors, index, out, work_);
  if (layer.output_scale == 1) return;
  work_.for_each_row(out.count, 0, [&](int row, float*) {
    for (float& value : std::span(out[row], hidden_size_)) value *= layer.output_scale;
  });
}

void Decoder::write_logits(Rows hidden, float* logits) {
  const Matrix& head = model_.lm_head;
  const Inputs inputs = work_.inputs_for({&head}, hidden, model_.final_norm);
  const Rows out{logits, logits_stride(), hidden.count};
  const bool is_scaled = model_.logit_scale != 1 || model_.logit_cap > 0;
  work_.parallel_for(head.num_panels(), out.count * kBlock, [&](int panel, float* sums) {
    head.multiply(work_.kernels, panel, inputs.of(head), sums);
    if (is_scaled) work_.kernels.scale_logits(sums, out.count * kBlock, model_.logit_scale, model_.logit_cap);
    for (int row = 0; row < out.count; ++row) std::copy_n(sums + row * kBlock, kBlock, out[row] + panel * kBlock);
  });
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
  bool has_run = false;
  try {
    batch_.assign(inputs);
    has_run = true;
    const FlushDenormals flush;
    run(logits.data(), taps);
  } catch (...) {
    for (const Batch::Sequence& each : batch_.sequences) each.cache->abandon_pass(each.first_slot, has_run);
    throw;
  }
  for (const Batch::Sequence& each : batch_.sequences) each.cache->finish_pass();
}

void Decoder::check(std::span<const ForwardInput> inputs, size_t num_logits, const Taps& taps) const {
  size_t num_rows = 0, num_logits_rows = 0;
  for (const ForwardInput& input : inputs) {
    const auto& [cache, tokens, parents, logits_indices, num_final] = input;
    require(cache && cache->layout == cache_layout_, "the cache belongs to another model");
    for (const auto& other : inputs) require(&other == &input || other.cache != cache, "use a cache once per call");
    require(!tokens.empty() && tokens.size() == parents.size(), "an input needs tokens, and a parent for each");
    for (const int id : tokens) require(0 <= id && id < model_.embedding.num_outputs, "a token id is out of range");
    require(0 <= num_final && num_final <= int(tokens.size()), "only an input's own tokens can be final");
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
  require(!model_.layers.empty(), "a model needs at least one layer");
  model_.lm_head.require_shape(model_.lm_head.num_outputs, hidden_size_);
  model_.final_norm.require_size(hidden_size_);
  if (const auto& per_layer = model_.per_layer_embedding) {
    per_layer->check(model_.embedding.num_outputs, hidden_size_, int(model_.layers.size()));
  }
  for (int index = 0; index < int(model_.layers.size()); ++index) prepare_layer(index);
  work_.rope_angles.resize(ropes_.size());
  auto& [full, sliding, window, recurrent] = *cache_layout_;
  for (PageLayout* pages : {&full, &sliding}) pages->pool = std::make_shared<PagePool>(pages->page_bytes);
  recurrent.pool = std::make_shared<PagePool>(sizeof(float) * recurrent.record_floats);
}

// Checks a layer, and gives its mixer a place in the cache and a RoPE table.
void Decoder::prepare_layer(int index) {
  Layer& layer = model_.layers[index];
  for (const RmsNorm* norm : {&layer.mixer_norm, &layer.feed_forward_norm}) norm->require_size(hidden_size_);
  for (const RmsNorm* norm : {&layer.mixer_output_norm, &layer.feed_forward_output_norm}) {
    norm->require_size_if_present(hidden_size_);
  }
  std::visit([&](const auto& block) { block.check(hidden_size_); }, layer.feed_forward);
  require(!std::holds_alternative<MlpBesideMoe>(layer.feed_forward) || !layer.feed_forward_output_norm.is_absent(),
          "a dense network beside experts needs a norm after their sum");
  require(!layer.per_layer_input || model_.per_layer_embedding, "a per-layer input needs per-layer embeddings");
  if (layer.per_layer_input) layer.per_layer_input->check(hidden_size_, model_.per_layer_embedding->size());

  CacheLayout& layout = *cache_layout_;
  Attention* attention = std::get_if<Attention>(&layer.mixer);
  if (!attention || attention->key) last_caching_layer_ = index;
  if (!attention) return std::get<GatedDelta>(layer.mixer).prepare(hidden_size_, layout);
  if (attention->key && layout.full.heads.empty() && layout.sliding.heads.empty()) {
    layout.full.format = layout.sliding.format = attention->key->format == Format::f32 ? Format::f32 : Format::f16;
  }
  const int source = attention->kv_source;
  const bool has_source = 0 <= source && source < index;
  attention->prepare(hidden_size_, has_source ? std::get_if<Attention>(&model_.layers[source].mixer) : nullptr, layout);
  attention->rope_index = int(std::find(ropes_.begin(), ropes_.end(), attention->rope) - ropes_.begin());
  if (attention->rope_index == int(ropes_.size())) ropes_.push_back(attention->rope);
}

}  // namespace specrace
