// The table that describes one forward pass to the kernels. csrc/cache/device_caches.cpp writes it from these structs.
//
// The table is an array of ints, which starts with a Batch and a Token for each row. A field that ends in `_at` is an
// index into that array. Since all that changes between passes is in the table, a list of launches can be replayed.

typedef struct {
  int num_rows, num_logits_rows, num_sequences, num_steps;
  int logits_rows_at, sequences_at, steps_at;
} Batch;

// A token's ancestors before position `trunk` lie in the slot of their position. `branch_at` has the others' slots,
// and then its own.
typedef struct {
  int position, slot, trunk, branch_at;
  int pages_at[2];             // The numbers of the sequence's full pages, and of its sliding ones.
  int num_old_slots;           // The cache had this many slots before the pass.
  int block_first, block_end;  // The input's tokens have these positions, if they are a chain.
} Token;

// Recurrent layers take a sequence's steps in order. csrc/cache/recurrent_state.h explains them.
typedef struct {
  int first_step, end_step;
  int state;          // The number of the page with its own state.
  int first_scratch;  // Its scratch state 1 is this one of the pass.
} Sequence;

enum { kNothing = -1, kMaxTaps = 8 };

// A source is a row of this pass, or kNothing, or for the cache's record number n, kNothing - 1 - n.
typedef struct {
  int from, to;           // The step reads one state and writes another. State 0 is the sequence's own.
  int kept;               // The record that a new token's row is copied to, or kNothing.
  int sources[kMaxTaps];  // The token's own inputs, and then its ancestors'.
} Step;
