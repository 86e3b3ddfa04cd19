// Matrix products. A work-group computes one panel of 32 outputs for a tile of rows.
//
// The arithmetic fixes the order in which an output's terms are added, which seems to allow only one thread for each
// output. That is far too few to keep a GPU's memory busy. But nearly all the work lies in reading the weights and in
// their integer sums, which need no order. So SLICES threads share an output. Each prepares a stretch of the inputs in
// its registers, and the running sum then passes through them in turn, like the baton in a relay.
//
// A team is 32 threads, which take the 32 outputs for TEAM_ROWS rows. The macros choose among variants:
//   PLAIN              one thread for each output, as the reference for the others
//   TEAM_ROWS, SLICES  a work-group has THREADS / 32 / SLICES teams for each slice, which share the tile's rows
//   STRETCH            the number of blocks that a thread prepares at a time
//   TENSOR_CORES       a team is a warp, and gets its integer sums from tensor cores
// FIRST_FORMAT and SECOND_FORMAT are those of the two matrices that a launch can take, and HAS_FLOATS says whether
// either is not quantised.

// From sm_100 on, the registers do not hold a longer stretch of two different formats.
#if TENSOR_CORES && !SAME_FORMATS && STRETCH > 2 && __CUDA_ARCH__ >= 1000
#undef STRETCH
#define STRETCH 2
#endif

#define TILE_ROWS (THREADS / 32 / SLICES * TEAM_ROWS)
#define LANE (THREAD % 32)
#define SLICE (THREAD / 32 % SLICES)
#define FIRST_ROW (THREAD / 32 / SLICES * TEAM_ROWS)
#define SUMS_STRIDE 33  // Threads that read different rows then use different banks of the local memory.
#define FLOAT_STRETCH (SLICES > 1 ? 2 : 1)
#define STAGED (SLICES * FLOAT_STRETCH * 32)

// What a work-group multiplies. `starts` has the index of the first input block of each of the tile's rows.
typedef struct {
  Bytes panel;
  GLOBAL const float* floats;
  GLOBAL const QuantizedBlock* quants;
  LOCAL const int* starts;
  uint num_blocks;
  int num_rows;
} Tile;

FUNCTION float add_run(const Format f, float sum, float total, float scale, float minimum, float4 scales, uint run) {
  const float scaled = fused(total, scale * scales.x, sum);
  return f.num_terms == 1 ? scaled
                          : fused(minimum,
                                  f.runs_per_block == 1 ? scales.y
                                  : run                 ? scales.w
                                                        : scales.z,
                                  scaled);
}

#if PLAIN

// Each of the following functions adds a tile's products to sums[row][output].
FUNCTION void add_quantized(const Format f, const Tile tile, LOCAL float* sums) {
  float sum = sums[THREAD];
  for (uint block = 0; block < tile.num_blocks; ++block) {
    GLOBAL const QuantizedBlock* inputs = tile.quants + tile.starts[0] + block;
    for (uint run = 0; run < f.runs_per_block; ++run) {
      int total = 0;
      for (uint quad = run * 8 / f.runs_per_block; quad < (run + 1) * 8 / f.runs_per_block; ++quad) {
        total = dot_quads(quad_of(f, tile.panel, block, quad, THREAD), ((GLOBAL const uint*)inputs)[quad], total);
      }
      const float minimum = term_of(f, tile.panel, block, run, f.num_terms - 1, THREAD);
      sum = add_run(f, sum, (float)total, term_of(f, tile.panel, block, run, 0, THREAD), minimum, inputs->scales, run);
    }
  }
  sums[THREAD] = sum;
}

FUNCTION void add_floats(const Format f, const Tile tile, LOCAL float* staged, LOCAL float* sums) {
  float sum = sums[THREAD];
  for (uint step = 0; step < tile.num_blocks * 32; ++step) {
    const uint i = step ^ f.has_bf16_factors;  // bf16 takes the odd input of each pair first.
    const float input = tile.floats[(size_t)tile.starts[0] * 32 + i];
    sum =
        fused(weight_of(f, tile.panel, i / 32, i % 32, THREAD), f.has_bf16_factors ? round_to_bf16(input) : input, sum);
  }
  sums[THREAD] = sum;
}

#else

// A thread has the sums of OUTPUTS outputs for ROWS rows. The two forms of `prepare_block` get their integer sums.
#if TENSOR_CORES

#define OUTPUTS 4
#define ROWS (TEAM_ROWS / 4)
FUNCTION int own_output(int o) { return LANE / 4 + 8 * o; }
FUNCTION int own_row(int r) { return FIRST_ROW + r / 2 * 8 + LANE % 4 * 2 + r % 2; }

// Converting integers is slow. A sum that starts from the bits of ROUNDER becomes a float by one subtraction.
FUNCTION void prepare_block(const Format f, const Tile tile, uint block, float totals[2][OUTPUTS][ROWS]) {
  int sums[OUTPUTS][ROWS];
  UNROLL for (uint part = 0; part < 2; ++part) {
    const uint quad = 4 * part + LANE % 4, run = part * f.runs_per_block / 2;
    uint weights[OUTPUTS];
    UNROLL for (int o = 0; o < OUTPUTS; ++o) {
      weights[o] = quad_of(f, tile.panel, block, quad, own_output(o));
      UNROLL for (int r = 0; r < ROWS; ++r) sums[o][r] = part == run ? ROUNDER_BITS : sums[o][r];
    }
    UNROLL for (int r = 0; r < ROWS; r += 2) {
      const uint inputs = ((GLOBAL const uint*)(tile.quants + tile.starts[FIRST_ROW + 4 * r + LANE / 4] + block))[quad];
      UNROLL for (int o = 0; o < OUTPUTS; o += 2) {
        multiply_on_tensor_cores(weights[o], weights[o + 1], inputs, &sums[o][r], &sums[o + 1][r]);
      }
    }
    UNROLL for (int o = 0; o < OUTPUTS; ++o) {
      UNROLL for (int r = 0; r < ROWS; ++r) totals[run][o][r] = as_float(sums[o][r]) - ROUNDER;
    }
  }
}

#else

#define OUTPUTS 1
#define ROWS TEAM_ROWS
FUNCTION int own_output(int o) { return LANE; }
FUNCTION int own_row(int r) { return FIRST_ROW + r; }

FUNCTION void prepare_block(const Format f, const Tile tile, uint block, float totals[2][OUTPUTS][ROWS]) {
  uint weights[8];
  UNROLL for (uint quad = 0; quad < 8; ++quad) weights[quad] = quad_of(f, tile.panel, block, quad, LANE);
  UNROLL for (int r = 0; r < ROWS; ++r) {
    int sum = 0;
    UNROLL for (uint part = 0; part < 2; ++part) {
      const uint4 x = tile.quants[tile.starts[own_row(r)] + block].quads[part];
      const uint *w = weights + 4 * part, run = part * f.runs_per_block / 2;
      sum =
          dot_quads(w[3], x.w, dot_quads(w[2], x.z, dot_quads(w[1], x.y, dot_quads(w[0], x.x, part == run ? 0 : sum))));
      totals[run][0][r] = (float)sum;
    }
  }
}

#endif

// Loads that no branch guards can all be under way at once. So a stretch that passes the end reads the last block
// again.
FUNCTION uint block_within(const Format f, const Tile tile, uint block) {
  return f.blocks_per_group >= STRETCH ? block : min(block, tile.num_blocks - 1);
}

FUNCTION void add_quantized(const Format f, const Tile tile, LOCAL float* sums) {
  float own[OUTPUTS][ROWS];
  NO_UNROLL for (uint round = 0; round * SLICES * STRETCH < tile.num_blocks; ++round) {
    const uint first = (round * SLICES + SLICE) * STRETCH;
    const bool has_work = first < tile.num_blocks && FIRST_ROW < tile.num_rows;
    float totals[STRETCH][2][OUTPUTS][ROWS], terms[STRETCH][2][OUTPUTS][2];
    if (has_work) {
      UNROLL for (uint b = 0; b < STRETCH; ++b) {
        const uint block = block_within(f, tile, first + b);
        prepare_block(f, tile, block, totals[b]);
        UNROLL for (uint i = 0; i < 4 * OUTPUTS; ++i) {
          const uint run = i % 2, term = i / 2 % 2, o = i / 4;
          const bool exists = run < f.runs_per_block && term < f.num_terms;
          terms[b][run][o][term] = exists ? term_of(f, tile.panel, block, run, term, own_output(o)) : 0.f;
        }
      }
    }
    NO_UNROLL for (int turn = 0; turn < SLICES; ++turn) {
      if (has_work && turn == SLICE) {
        UNROLL for (int i = 0; i < OUTPUTS * ROWS; ++i) {
          if (SLICES > 1 || round == 0)
            own[i / ROWS][i % ROWS] = sums[own_row(i % ROWS) * SUMS_STRIDE + own_output(i / ROWS)];
        }
        UNROLL for (uint b = 0; b < STRETCH; ++b) {
          if (block_within(f, tile, first + b) != first + b) continue;
          UNROLL for (int r = 0; r < ROWS; ++r) {
            const float4 scales = tile.quants[tile.starts[own_row(r)] + first + b].scales;
            UNROLL for (uint i = 0; i < 2 * OUTPUTS; ++i) {
              const uint run = i / OUTPUTS, o = i % OUTPUTS;
              if (run >= f.runs_per_block) continue;
              own[o][r] =
                  add_run(f, own[o][r], totals[b][run][o][r], terms[b][run][o][0], terms[b][run][o][1], scales, run);
            }
          }
        }
        UNROLL for (int i = 0; i < OUTPUTS * ROWS; ++i) {
          if (SLICES > 1 || first + STRETCH >= tile.num_blocks)
            sums[own_row(i % ROWS) * SUMS_STRIDE + own_output(i / ROWS)] = own[i / ROWS][i % ROWS];
        }
      }
#if SLICES > 1
      BARRIER;
#endif
    }
  }
}

// Every float product lies on the chain, so the slices share only the reading. The inputs are staged in local memory,
// since a thread whose turn it is must not wait for them.
FUNCTION void add_floats(const Format f, const Tile tile, LOCAL float* staged, LOCAL float* sums) {
  const uint size = tile.num_blocks * 32;
  NO_UNROLL for (uint start = 0; start < size; start += STAGED) {
    const uint first = start / 32 + SLICE * FLOAT_STRETCH;
    const bool has_work = first < tile.num_blocks && FIRST_ROW < tile.num_rows;
    float weights[FLOAT_STRETCH * 32];
    UNROLL for (uint i = 0; i < FLOAT_STRETCH * 32; ++i) {
      weights[i] =
          weight_of(f, tile.panel, min(first + i / 32, tile.num_blocks - 1), i % 32 ^ f.has_bf16_factors, LANE);
    }
    FOR_EACH(i, TILE_ROWS * STAGED) {
      const float input = tile.floats[(size_t)tile.starts[i / STAGED] * 32 + min(start + i % STAGED, size - 1)];
      staged[i ^ f.has_bf16_factors] = f.has_bf16_factors ? round_to_bf16(input) : input;
    }
    BARRIER;
    NO_UNROLL for (int turn = 0; turn < SLICES; ++turn) {
      if (has_work && turn == SLICE) {
        float own[TEAM_ROWS];
        UNROLL for (int r = 0; r < TEAM_ROWS; ++r) own[r] = sums[(FIRST_ROW + r) * SUMS_STRIDE + LANE];
        UNROLL for (uint b = 0; b < FLOAT_STRETCH; ++b) {
          if (first + b >= tile.num_blocks) continue;
          UNROLL for (uint i = 32 * b; i < 32 * b + 32; i += 4) {
            UNROLL for (int r = 0; r < TEAM_ROWS; ++r) {
              const float4 x =
                  *(LOCAL const float4*)(staged + (FIRST_ROW + r) * STAGED + SLICE * FLOAT_STRETCH * 32 + i);
              own[r] = fused(weights[i + 1], x.y, fused(weights[i], x.x, own[r]));
              own[r] = fused(weights[i + 3], x.w, fused(weights[i + 2], x.z, own[r]));
            }
          }
        }
        UNROLL for (int r = 0; r < TEAM_ROWS; ++r) sums[(FIRST_ROW + r) * SUMS_STRIDE + LANE] = own[r];
      }
      BARRIER;
    }
  }
}

#endif

FUNCTION void multiply_panel(const Format f, Tile tile, Bytes matrix, GLOBAL const float* bias, int panel,
                             LOCAL float* staged, LOCAL float* sums) {
  tile.panel = panel_of(f, matrix, tile.num_blocks, panel);
  FOR_EACH(i, TILE_ROWS * 32) sums[i / 32 * SUMS_STRIDE + i % 32] = bias ? bias[panel * 32 + i % 32] : 0.f;
  BARRIER;
  if (HAS_FLOATS && f.float_bytes) add_floats(f, tile, staged, sums);
  else add_quantized(f, tile, sums);
  BARRIER;
}

// What becomes of the sums. A gated product takes the same panel of both matrices, as a network's gate and up.
enum { kStore, kAdd, kAddToZero, kLogits, kGated };

typedef struct {
  int num_blocks;
  int first_panels;     // The first matrix has this many panels, for each expert if it has experts.
  int counts_logits;    // There is a row of inputs for each row of logits, and not for each token.
  int choices_per_row;  // With experts, this many choices share a row of the inputs. Each has its own row of results.
  int ending;
  int stride, first_output;  // Results lie in rows of `stride` floats, from this column on.
  float logit_scale, logit_cap;
  Activation activation;
} Product;

// The work-groups are [tile][panel]. Unless the product is gated, the second matrix's outputs follow the first's.
//   expert_tiles  is null, or the table from `group_by_expert`
//   panels        is null, or a count followed by the only panels to compute, whose results then lie side by side
KERNEL multiply(GLOBAL const Batch* batch, const Product p, Bytes first, GLOBAL const float* first_bias, Bytes second,
                GLOBAL const float* second_bias, GLOBAL const float* floats, GLOBAL const QuantizedBlock* quants,
                GLOBAL const int* expert_tiles, GLOBAL const int* panels, GLOBAL float* results,
                GLOBAL QuantizedBlock* quantized_results) {
  SHARED float sums[2 * TILE_ROWS * SUMS_STRIDE];
  SHARED float4 staged[HAS_FLOATS ? TILE_ROWS * STAGED / 4 : 1];
  SHARED int starts[TILE_ROWS], rows[TILE_ROWS];
  const Format first_format = FIRST_FORMAT, second_format = SECOND_FORMAT;

  GLOBAL const int* listed = expert_tiles ? expert_tiles + 1 + GROUP_X * (2 + TILE_ROWS) : expert_tiles;
  const int count = p.counts_logits ? batch->num_logits_rows : batch->num_rows;
  const int num_rows = !listed ? min(TILE_ROWS, count - GROUP_X * TILE_ROWS) : GROUP_X < *expert_tiles ? listed[1] : 0;
  if (num_rows <= 0 || (panels && GROUP_Y >= *panels)) return;
  FOR_EACH(i, TILE_ROWS) {
    const int within = min(i, num_rows - 1), row = listed ? listed[2 + within] : GROUP_X * TILE_ROWS + within;
    rows[i] = row;
    starts[i] = row / p.choices_per_row * p.num_blocks;
  }
  const Tile tile = {first, floats, quants, starts, (uint)p.num_blocks, num_rows};

  const int panel = panels ? panels[1 + GROUP_Y] : GROUP_Y, is_second = panel >= p.first_panels;
  const int own_panel = panel + (listed ? listed[0] : -is_second) * p.first_panels;
  NO_UNROLL for (int step = 0; step <= (p.ending == kGated); ++step) {
    const int side = step + is_second;
    LOCAL float* own_sums = sums + step * TILE_ROWS * SUMS_STRIDE;
    if (side == 0 || SAME_FORMATS) {
      multiply_panel(first_format, tile, side ? second : first, side ? second_bias : first_bias, own_panel,
                     (LOCAL float*)staged, own_sums);
    } else {
      multiply_panel(second_format, tile, second, second_bias, own_panel, (LOCAL float*)staged, own_sums);
    }
  }

  FOR_EACH(i, num_rows * 32) {
    LOCAL float* sum = sums + i / 32 * SUMS_STRIDE + i % 32;
    const size_t at =
        (size_t)rows[i / 32] * (panels ? *panels * 32 : p.stride) + p.first_output + GROUP_Y * 32 + i % 32;
    if (p.ending == kGated) {
      *sum = activate(p.activation, *sum, sum[TILE_ROWS * SUMS_STRIDE]);
    } else if (p.ending == kLogits) {
      const float logit = *sum * p.logit_scale, cap = p.logit_cap;
      results[at] = cap > 0.f ? cap - times_sigmoid(2.f * cap, logit * (-2.f / cap)) : logit;
    } else {
      results[at] = p.ending == kAdd ? results[at] + *sum : p.ending == kAddToZero ? 0.f + *sum : *sum;
    }
  }
  BARRIER;
  FOR_EACH(i, p.ending == kGated ? num_rows : 0) {
    write_local_inputs(sums + i * SUMS_STRIDE, results, quantized_results, (size_t)rows[i] * p.first_panels + GROUP_Y);
  }
  BARRIER;
}
