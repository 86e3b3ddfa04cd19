// The gated delta rule (Yang et al. 2024), one token at a time.
//
// Prompts, trees and plain steps all use this one recurrence. The chunked form would sum in another order.

// softplus(x) is max(x, 0) + log(1 + t) for t = exp(-|x|), and 1 + t is (1 + s) / (1 - s) for s = t / (2 + t).
void delta_gates(float* betas, float* decays, const float* decay_rates, const float* step_biases, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const F32 x = load<F32>(decays + i) + load_within(step_biases, i, size, 0), t = exp(smaller(x, -x));
    const F32 softplus = larger(x, F32{}) + log_ratio(t / (2 + t));
    store(decays + i, exp(load_within(decay_rates, i, size, 0) * softplus));
    store(betas + i, times_sigmoid(splat(1), load<F32>(betas + i)));
  }
}

// Each column of the state is updated on its own. Row i joins partial sum i % 4, which hides the additions' latency.
void delta_step(const DeltaToken& token, int key_dim, const float* state, float* next_state, float* result) {
  constexpr int kParts = 4, V = 2;
  const auto [query, key, value, beta, decay] = token;
  for (int column = 0; column < kBlock; column += V * kLanes) {
    F32 recalled[kParts][V] = {}, output[kParts][V] = {}, delta[V];
    const auto total = [](const F32(&parts)[kParts][V], int v) {
      return (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v]);
    };
    NO_UNROLL for (int row = 0; row < key_dim; row += kParts) {
      UNROLL for (int i = 0; i < kParts; ++i) {
        UNROLL for (int v = 0; v < V; ++v) {
          const int at = (row + i) * kBlock + column + v * kLanes;
          recalled[i][v] = fma(load<F32>(state + at), splat(key[row + i]), recalled[i][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < V; ++v) {
      delta[v] = (load<F32>(value + column + v * kLanes) - total(recalled, v) * decay) * beta;
    }
    NO_UNROLL for (int row = 0; row < key_dim; row += kParts) {
      UNROLL for (int i = 0; i < kParts; ++i) {
        const F32 key_part = splat(key[row + i]), query_part = splat(query[row + i]);
        UNROLL for (int v = 0; v < V; ++v) {
          const int at = (row + i) * kBlock + column + v * kLanes;
          const F32 updated = fma(key_part, delta[v], load<F32>(state + at) * decay);
          store(next_state + at, updated);
          output[i][v] = fma(updated, query_part, output[i][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < V; ++v) store(result + column + v * kLanes, total(output, v));
  }
}
