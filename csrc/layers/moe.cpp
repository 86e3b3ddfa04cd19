#include "layers/moe.h"

#include <cfloat>
#include <cmath>
#include <utility>

namespace specrace {
namespace {

// The rows that go to one expert, in ascending order, and their weights.
struct Group {
  const Mlp* expert;
  std::span<int> rows;
  std::span<float> weights;
  Inputs inputs = {};
  Activations gated = {};

  int size() const { return int(rows.size()); }
  int num_rows_before(int row) const { return int(std::lower_bound(rows.begin(), rows.end(), row) - rows.begin()); }
};

// The groups that have rows lie in the order of their experts' ids, with the shared expert last.
struct Routing {
  std::vector<Group> groups;
  std::vector<int> rows;  // The groups' spans lie end to end in these two.
  std::vector<float> weights;
};

struct Choice {
  int expert;
  float weight;
};

// Writes each expert's sigmoid to `terms`, and overwrites its score with what ranks it. Returns 1, or NaN if a term is.
float sigmoid_terms(const Moe& moe, const Kernels& kernels, float* scores, float* terms) {
  const int num_experts = int(moe.experts.size());
  std::fill_n(terms, num_experts, 1.f);
  kernels.sigmoid_gate(terms, scores, num_experts);
  for (int i = 0; i < num_experts; ++i)
    scores[i] = terms[i] + (moe.selection_biases.empty() ? 0 : moe.selection_biases[i]);
  return std::any_of(terms, terms + num_experts, [](float term) { return std::isnan(term); }) ? NAN : 1;
}

// Overwrites `scores`, and chooses distinct experts even if they are not finite. A NaN among them reaches every weight.
void choose_experts(const Moe& moe, const Kernels& kernels, float* scores, float* terms, std::span<Choice> choices) {
  const int num_experts = int(moe.experts.size());
  float total = moe.has_sigmoid_scores ? sigmoid_terms(moe, kernels, scores, terms)
                                       : kernels.softmax_terms(scores, num_experts, terms);
  for (float& score : std::span(scores, num_experts)) score = score > -FLT_MAX ? score : -FLT_MAX;
  for (Choice& choice : choices) {
    const int best = int(std::max_element(scores, scores + num_experts) - scores);  // The first of equals wins.
    choice = {best, terms[best]};
    scores[best] = -INFINITY;
  }
  if (moe.renormalizes && !std::isnan(total)) {
    total = 0;
    for (const Choice& choice : choices) total += choice.weight;
    if (moe.has_sigmoid_scores) total += 1e-6f;  // All the chosen sigmoids may be zero.
  }
  for (auto& [expert, weight] : choices) {
    weight = weight / total * (moe.expert_scales.empty() ? 1 : moe.expert_scales[expert]);
  }
}

Routing route(const Moe& moe, Rows scores, Workspace& work) {
  const int num_experts = int(moe.experts.size()), per_row = moe.experts_per_token + bool(moe.shared_expert);
  std::vector<Choice> choices(size_t(scores.count) * per_row);
  const Job job{"routing", scores.count, kWorkPerFloat * double(choices.size()) * num_experts, size_t(num_experts)};
  work.parallel_for(job, [&](int row, float* terms) {
    const std::span<Choice> own(&choices[size_t(row) * per_row], per_row);
    own.back() = {num_experts, 1};  // The shared expert's choice, which is overwritten if there is none.
    if (moe.shared_gate) work.kernels.sigmoid_gate(&own.back().weight, scores[row] + padded(num_experts), 1);
    choose_experts(moe, work.kernels, scores[row], terms, own.first(moe.experts_per_token));
  });

  // A counting sort groups the choices by expert.
  Routing routing{{}, std::vector<int>(choices.size()), std::vector<float>(choices.size())};
  std::vector<size_t> next(num_experts + 1);
  for (const Choice& choice : choices) ++next[choice.expert];
  routing.groups.reserve(std::min(next.size(), choices.size()));
  for (size_t id = 0, start = 0; id < next.size(); ++id) {
    const size_t count = std::exchange(next[id], start);
    if (count == 0) continue;
    const Mlp* expert = id < moe.experts.size() ? &moe.experts[id] : &*moe.shared_expert;
    routing.groups.push_back({expert, {&routing.rows[start], count}, {&routing.weights[start], count}});
    start += count;
  }
  for (size_t index = 0; index < choices.size(); ++index) {
    const size_t at = next[choices[index].expert]++;
    routing.rows[at] = int(index / per_row);
    routing.weights[at] = choices[index].weight;
  }
  return routing;
}

// Gives each group its own rows of the inputs, and room for the inputs of its `down`.
void gather(std::span<Group> groups, const Inputs& inputs, Workspace& work) {
  const int num_rows = inputs.forms[0].num_rows, size = padded(work.hidden_size);
  size_t num_floats = 0;
  for (Group& group : groups) {
    const auto& [gate, up, down, activation] = *group.expert;
    group.inputs = {{inputs.of(gate), inputs.of(up)}, take_same_activations(gate.format, up.format) ? 1 : 2};
    num_floats += size_t(group.size()) * (padded(down.num_inputs) + group.inputs.num_forms * size);
  }
  float* room = work.temporary[1].reserve(num_floats);
  const auto take = [&](Format format, int count, int row_size) {
    return Activations{format, std::exchange(room, room + size_t(count) * row_size), count};
  };
  for (Group& group : groups) {
    group.gated = take(group.expert->down.format, group.size(), padded(group.expert->down.num_inputs));
    if (group.size() == num_rows) continue;
    for (Activations& form : std::span(group.inputs.forms, group.inputs.num_forms)) {
      form = take(form.format, group.size(), size);
    }
  }
  work.parallel_for({"gathering", int(groups.size()), num_rows > 1 ? 4.0 * num_floats : 0}, [&](int item, float*) {
    const Group& group = groups[item];
    if (group.size() == num_rows) return;
    for (const Activations& form : std::span(group.inputs.forms, group.inputs.num_forms)) {
      work.kernels.gather_activations(*inputs.find(form.format), group.rows.data(), size / kBlock, form);
    }
  });
}

double down_work(std::span<const Group> groups) {
  double total = 0;
  for (const Group& group : groups) total += product_work(group.expert->down, group.size());
  return total;
}

void gate_all(std::span<const Group> groups, int num_rows, Workspace& work) {
  // Only the last group, the shared expert, may have another number of panels.
  const int last = int(groups.size()) - 1, panels_each = groups[0].expert->gate.num_panels();
  const int num_panels = last * panels_each + groups[last].expert->gate.num_panels();
  const Job job{"experts' gate and up", num_panels, 2 * down_work(groups), size_t(2) * num_rows * kBlock};
  work.parallel_for(job, [&](int item, float* sums) {
    const int index = std::min(item / panels_each, last);
    const Group& group = groups[index];
    group.expert->gate_tile(work.kernels, {item - index * panels_each, 0, group.size()}, group.inputs, group.gated,
                            sums);
  });
}

// A work item owns a range of the outputs for a slice of the rows, and goes through all experts for it. That fixes the
// order of each sum.
void add_outputs(std::span<const Group> groups, Rows out, Workspace& work) {
  constexpr int kItemsPerThread = 2;  // Slices leave each expert few rows, so they are a last resort.
  const int num_panels = blocks_for(work.hidden_size);
  const int panels_each = std::clamp(num_panels / (kItemsPerThread * work.num_threads()), 1, 8);
  const Job job{"experts' down", (num_panels + panels_each - 1) / panels_each, down_work(groups), kBlock};
  const auto add_range = [&](Tile range, float* sums) {
    const int begin = range.panel * panels_each, end = std::min(begin + panels_each, num_panels);
    for (const Group& group : groups) {
      const int first = group.num_rows_before(range.first_row);
      const int count = group.num_rows_before(range.first_row + range.num_rows) - first;
      if (&group != &groups.back()) (&group + 1)->expert->down.prefetch(begin);
      for (Tile tile{begin, first, count}; count > 0 && tile.panel < end; ++tile.panel) {
        group.expert->down.multiply(work.kernels, tile.panel, tile.of(group.gated), sums);
        for (int i = 0; i < count; ++i) {
          float* totals = out[group.rows[first + i]] + tile.panel * kBlock;
          work.kernels.add_scaled(totals, sums + i * kBlock, kBlock, group.weights[first + i]);
        }
      }
    }
  };
  work.for_each_tile(job, out.count, add_range, kItemsPerThread);
}

}  // namespace

void Moe::run(const RmsNorm& norm, Rows in, Rows out, Workspace& work) const {
  const Rows scores = rows_in(work.temporary[0], in.count, padded(router.num_outputs) + kBlock);
  const Matrices routers = {&router, or_null(shared_gate)};
  if (!router_norm.is_absent()) work.store_products(routers, in, router_norm, scores);
  const Mlp &first = experts[0], &shared = shared_expert ? *shared_expert : first;
  const Inputs inputs =
      work.inputs_for({&first.gate, &first.up, &shared.gate, &shared.up, &router, or_null(shared_gate)}, in, norm);
  if (router_norm.is_absent()) work.store_products(routers, inputs, scores);

  Routing routing = route(*this, scores, work);
  gather(routing.groups, inputs, work);
  gate_all(routing.groups, in.count, work);
  add_outputs(routing.groups, out, work);
}

void Moe::check(int hidden_size) const {
  require(0 < experts_per_token && experts_per_token <= int(experts.size()), "a token needs from one to all experts");
  router.require_shape(int(experts.size()), hidden_size);
  for (const Mlp& expert : experts) {
    expert.check(hidden_size);
    expert.gate.require_shape(experts[0].gate.num_outputs, hidden_size);
    require(expert.gate.format == experts[0].gate.format && expert.up.format == experts[0].up.format,
            "all experts of a layer must have the same formats");
  }
  if (shared_expert) shared_expert->check(hidden_size);
  if (shared_gate) shared_gate->require_shape(1, hidden_size);
  router_norm.require_size_if_present(hidden_size);
  require(expert_scales.empty() || expert_scales.size() == experts.size(), "each expert needs its scale");
  require(selection_biases.empty() || (has_sigmoid_scores && selection_biases.size() == experts.size()),
          "selection biases need sigmoid scores, and a value for each expert");
}

void MlpBesideMoe::run(const RmsNorm& norm, Rows in, Rows out, Workspace& work) const {
  work.add_normed(mlp_output_norm, 1, out, work.part_output, [&](Rows to) { mlp.run(norm, in, to, work); });
  work.add_normed(moe_output_norm, 1, out, work.part_output, [&](Rows to) { moe.run(moe_norm, in, to, work); });
}

void MlpBesideMoe::check(int hidden_size) const {
  mlp.check(hidden_size);
  moe.check(hidden_size);
  for (const RmsNorm* norm : {&mlp_output_norm, &moe_norm, &moe_output_norm}) norm->require_size(hidden_size);
}

}  // namespace specrace
