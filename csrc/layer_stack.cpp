#include "layer_stack.h"

#include <algorithm>

namespace specrace {

void FeedForward::run(Rows hidden, Workspace& work) const {
  work.add_normed(output_norm, residual_scale, hidden, work.block_output,
                  [&](Rows to) { std::visit([&](const auto& own) { own.run(norm, hidden, to, work); }, block); });
}

void FeedForward::check(int hidden_size) const {
  norm.require_size(hidden_size);
  output_norm.require_size_if_present(hidden_size);
  std::visit([&](const auto& own) { own.check(hidden_size); }, block);
  require(!std::holds_alternative<MlpBesideMoe>(block) || !output_norm.is_absent(),
          "a dense network beside experts needs a norm after their sum");
}

void LayerStack::run_layer(int index, Rows in, Rows out, Rows per_layer_vectors) {
  const Layer& layer = layers_[index];
  work_.add_normed(layer.mixer_output_norm, layer.residual_scale, out, work_.block_output, [&](Rows to) {
    std::visit([&](const auto& block) { block.run(layer.mixer_norm, in, to, batch_, work_); }, layer.mixer);
  });
  if (out.count == 0) return;
  layer.feed_forward.run(out, work_);
  if (layer.per_layer_input) layer.per_layer_input->run(per_layer_vectors, index, out, work_);
  if (layer.output_scale == 1) return;
  work_.for_each_row(out.count, hidden_size_, [&](int row, float*) {
    for (float& value : std::span(out[row], hidden_size_)) value *= layer.output_scale;
  });
}

LayerStack::LayerStack(std::vector<Layer> layers, int hidden_size, const Kernels& kernels,
                       std::shared_ptr<ThreadPool> pool, const LayerStack* target)
    : layers_(std::move(layers)),
      hidden_size_(hidden_size),
      pool_(pool),
      work_(kernels, *pool, hidden_size),
      cache_layout_(target ? target->cache_layout_ : std::make_shared<CacheLayout>()) {
  require(!layers_.empty(), "a model needs at least one layer");
  for (int index = 0; index < int(layers_.size()); ++index) prepare_layer(index, target);
  work_.rope_angles.resize(ropes_.size());
  if (target) return;
  auto& [full, sliding, window, recurrent] = *cache_layout_;
  for (PageLayout* pages : {&full, &sliding}) pages->pool = std::make_shared<PagePool>(pages->page_bytes);
  recurrent.states = std::make_shared<PagePool>(sizeof(float) * recurrent.state_floats, false);
  recurrent.records = std::make_shared<PagePool>(sizeof(float) * recurrent.record_floats);
}

// Checks a layer, and gives its mixer a place in the cache and a RoPE table.
void LayerStack::prepare_layer(int index, const LayerStack* target) {
  Layer& layer = layers_[index];
  for (const RmsNorm* norm : {&layer.mixer_norm, &layer.mixer_output_norm}) norm->require_size_if_present(hidden_size_);
  layer.feed_forward.check(hidden_size_);

  CacheLayout& layout = *cache_layout_;
  Attention* attention = std::get_if<Attention>(&layer.mixer);
  require(!target || (attention && !attention->key), "layers that borrow a cache cannot write to it");
  if (!attention || attention->key) last_caching_layer_ = index;
  const auto prepare_recurrent = [&]<class Mixer>(Mixer& mixer) {
    if constexpr (!std::is_same_v<Mixer, Attention>) mixer.prepare(hidden_size_, layout);
  };
  if (!attention) return std::visit(prepare_recurrent, layer.mixer);
  if (attention->key && layout.full.heads.empty() && layout.sliding.heads.empty()) {
    layout.full.format = layout.sliding.format = attention->key->format == Format::f32 ? Format::f32 : Format::f16;
  }
  const int source = attention->kv_source;
  const std::vector<Layer>& sources = target ? target->layers_ : layers_;
  const bool has_source = 0 <= source && source < (target ? int(sources.size()) : index);
  attention->prepare(hidden_size_, has_source ? std::get_if<Attention>(&sources[source].mixer) : nullptr, layout);
  attention->rope_index = int(std::find(ropes_.begin(), ropes_.end(), attention->rope) - ropes_.begin());
  if (attention->rope_index == int(ropes_.size())) ropes_.push_back(attention->rope);
}

}  // namespace specrace
