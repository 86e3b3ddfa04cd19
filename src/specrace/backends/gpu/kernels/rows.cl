// The operations on rows that come between products. A work-group takes one row, or one part of a row.

// Turns rows into a product's inputs, through a norm if there is one. With `takes_logits_rows`, it takes only those.
KERNEL prepare_inputs(GLOBAL const Batch* batch, GLOBAL const float* source, int stride, int size,
                      GLOBAL const float* norm, float epsilon, int takes_logits_rows, GLOBAL float* floats,
                      GLOBAL QuantizedBlock* quants) {
  SHARED float lanes[32];
  if (GROUP_X >= (takes_logits_rows ? batch->num_logits_rows : batch->num_rows)) return;
  source +=
      (size_t)stride * (takes_logits_rows ? ((GLOBAL const int*)batch)[batch->logits_rows_at + GROUP_X] : GROUP_X);
  const float factor = factor_of(source, norm, size, epsilon, lanes);
  FOR_EACH(block, blocks_for(size)) {
    float values[32];
    UNROLL for (int i = 0; i < 32; ++i) {
      const float value = normed(source, norm, factor, min(block * 32 + i, size - 1));
      values[i] = block * 32 + i < size ? value : 0.f;
    }
    write_inputs(values, floats, quants, (size_t)GROUP_X * blocks_for(size) + block);
  }
  BARRIER;
}

enum { kStore, kAdd, kAddToZero };

// Writes scale * norm(source), or adds it. Without a norm, `totals` may be the source.
KERNEL join_rows(GLOBAL const Batch* batch, GLOBAL const float* source, int size, GLOBAL const float* norm,
                 float epsilon, float scale, int mode, GLOBAL float* totals, int stride, int first_column) {
  SHARED float lanes[32];
  if (GROUP_X >= batch->num_rows) return;
  source += (size_t)GROUP_X * padded(size);
  totals += (size_t)GROUP_X * stride + first_column;
  const float factor = factor_of(source, norm, size, epsilon, lanes);
  FOR_EACH(i, size) {
    const float value = normed(source, norm, factor, i);
    totals[i] = mode == kStore ? value * scale : fused(value, scale, mode == kAdd ? totals[i] : 0.f);
  }
  BARRIER;
}

// Writes activate(gates, norm(ups)), where the norm applies to each part. The work-groups are [row][part].
KERNEL gate_rows(GLOBAL const Batch* batch, GLOBAL const float* gates, int gates_stride, int first_gate,
                 GLOBAL const float* ups, int ups_stride, int first_up, int size, GLOBAL const float* norm,
                 float epsilon, const Activation activation, GLOBAL float* results, int stride) {
  SHARED float lanes[32];
  if (GROUP_X >= batch->num_rows) return;
  gates += (size_t)GROUP_X * gates_stride + first_gate + GROUP_Y * size;
  ups += (size_t)GROUP_X * ups_stride + first_up + GROUP_Y * size;
  results += (size_t)GROUP_X * stride + GROUP_Y * size;
  const float factor = factor_of(ups, norm, size, epsilon, lanes);
  FOR_EACH(i, size) results[i] = activate(activation, gates[i], normed(ups, norm, factor, i));
  BARRIER;
}

// Turns the projection of a token's embedding into its per-layer vectors, in place. The work-groups are [row][layer].
KERNEL mix_per_layer(GLOBAL const Batch* batch, GLOBAL float* vectors, GLOBAL const float* looked_up, int stride,
                     int size, int hidden_size, GLOBAL const float* norm, float epsilon) {
  SHARED float lanes[32];
  if (GROUP_X >= batch->num_rows) return;
  const size_t first = (size_t)GROUP_X * stride + GROUP_Y * size;
  FOR_EACH(i, size) vectors[first + i] *= 1.f / square_root((float)hidden_size);
  BARRIER;
  const float factor = factor_of(vectors + first, norm, size, epsilon, lanes);
  FOR_EACH(i, size) {
    const float sum = normed(vectors + first, norm, factor, i) + looked_up[first + i] * square_root((float)size);
    vectors[first + i] = sum * square_root(0.5f);
  }
  BARRIER;
}

// A page has `num_slots` slots. Its first part lies as [unit of 16 bytes][slot], as keys do, and the rest by slot.
FUNCTION size_t unit_at(int place, int unit, int num_slots, int num_units, int num_key_units) {
  const size_t page = (size_t)(place / num_slots) * num_slots * num_units;
  const int slot = place % num_slots;
  if (unit < num_key_units) return page + unit * num_slots + slot;
  return page + num_key_units * num_slots + slot * (num_units - num_key_units) + unit - num_key_units;
}

// Copies slots within one layer's pages. `moves` has a count, and then pairs of places: page * num_slots + slot. A move
// from kNothing clears. One move may read what another wrote, so a thread makes them all, for one unit of each slot.
KERNEL move_slots(GLOBAL const int* moves, GLOBAL uint4* pages, int num_slots, int num_units, int num_key_units) {
  const int unit = GROUP_X * THREADS + THREAD;
  if (unit >= num_units) return;
  for (int move = 0; move < *moves; ++move) {
    const int from = moves[1 + 2 * move], to = moves[2 + 2 * move];
    uint4 values = {0, 0, 0, 0};
    if (from != kNothing) values = pages[unit_at(from, unit, num_slots, num_units, num_key_units)];
    pages[unit_at(to, unit, num_slots, num_units, num_key_units)] = values;
  }
}
