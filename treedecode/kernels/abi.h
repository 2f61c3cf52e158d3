// Structures and constants that the C kernels, the CUDA kernels and abi.py share.
#pragma once

#define PAGE_TOKENS 64  // Pages are assigned to ranks round-robin.
#define TILE_TOKENS 16  // A tile is the unit of storage and of work: keys, then values, then scales, of one KV head.
#define PAGE_TILES (PAGE_TOKENS / TILE_TOKENS)
#define BLOCK_BYTES 65536  // A block is the unit of allocation, and holds a whole number of tiles.

#define STEP_SEQUENCES 128
#define SHARED_LEVELS 4  // A GPU finds this many nested prefixes of a sequence.

#define STRIPES 128  // Page p of a reproducible sequence belongs to stripe p % STRIPES, which is summed separately.

// A state row is the numerator, padded with zeros, followed by these words.
#define STATE_MAX 0
#define STATE_DENOMINATOR 1
#define STATE_SIGNATURE 2  // These raw bits identify the request, so that ranks notice when theirs differ.
#define STATE_TRAILER 4

// This is the maximum of an empty state. Unlike -inf it gives no NaN in `a - b`, and no finite score lies below it.
#define LOWEST (-3.402823466e+38f)

enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT8, FLOAT8_E4M3, BOOL, INT32, INT64 };

enum { COMBINE_OK, COMBINE_TIMED_OUT, COMBINE_MISMATCH, COMBINE_PEER_LEFT, COMBINE_NODE_TIMED_OUT };
// A status can also name the rank that caused it.
#define BLAME(status, rank) ((status) | ((rank) + 1) << 8)

// A caller's [tokens, heads, dims] array. Strides are in bytes.
typedef struct {
  const char* data;
  long long token_stride, head_stride, dim_stride, dtype;
} Array;

// One number per query head or token. `data` is null for an option that was not given.
typedef struct {
  const char* data;
  int stride, dtype;
} Vector;

// One rank's part of one layer of a sequence. Its tiles are ordered by local page, then KV head, then token.
typedef struct {
  const int* blocks;     // the pool blocks that hold those tiles
  const int* positions;  // the global position of each local page's first token
  int pages;             // local pages allocated
  int local_tokens;      // tokens stored here
  int length;            // tokens stored on all ranks
  int kept_from;         // tokens before this have been dropped, and their blocks must not be read
  int failed;            // if set, a step stores nothing and yields NaN
  unsigned signature;    // It is mixed into the step's signature, so that ranks notice when their plans differ.
} Shard;

// An entry of a table in GPU memory. A CUDA graph reads its shards from there, because a replay runs no host code.
typedef struct {
  Shard shard;        // It describes the first of the layers that share this entry.
  int blocks_stride;  // The block tables of those layers lie this many entries apart.
  int reserved;       // A replay fails if it would grow the length beyond this.
  unsigned owner;     // Entries are reused, so a replay fails unless its work names this owner.
  int sharing;        // A planned step's hint of which pages its sequences share; see cache/sharing.py.
} TableEntry;

// If an owner has this bit, each replay advances its entries. Otherwise the host writes them before each replay.
#define ADVANCING 1

// One sequence's share of a step.
typedef struct {
  Shard shard;
  TableEntry* entry;  // if not null, it is read in place of `shard`
  int entry_row;      // which of the entry's layers this is
  unsigned entry_owner;
  Array q, k, v;
  int query_tokens;
  int new_tokens;    // k and v are stored first, at the positions from `length` on.
  int later_tokens;  // This many keys follow the last query. It is 0 unless a long call is cut into slices.
  int first_row;     // The sequence starts at this row of the result, which has a row per query token and head.
} Work;

// The masking options of one sequence.
typedef struct {
  Array mask;    // [query tokens, heads, mask_keys]
  Array blocks;  // [query blocks, 1, key blocks], starting at the block of the first query
  Vector depths;
  int mask_keys, block_size;
  int earlier_tokens;  // Earlier slices of the same call had this many queries.
  int unused;
} Masking;

#define HIDDEN_WEIGHT (-1.0f)

// The destination [row][key] for the softmax weights of the keys [start, stop).
typedef struct {
  float* data;
  const float* lse;
  int start, stop;
} Weights;

// The destination for normalized output rows. `lse` may be null.
typedef struct {
  char* data;
  float* lse;
  int dtype, value_dim;
} Output;

typedef struct {
  char* pool;
  int kv_heads, q_heads, head_dim, value_dim;
  float scale;
  int causal;
  unsigned signature;
  int count;      // The step has this many Work entries.
  int window;     // 0 means no window.
  float softcap;  // 0 means no cap.
  Vector alibi, sinks;
} Step;

// GPU only: where a step's results and its blocks' partial states go.
typedef struct {
  Output output;  // It is used when `states` is null.
  float* states;
  float* partials;     // two slots per thread block
  unsigned* counters;  // one per thread block and one more; all zero between launches
  char* runs;          // the `RunPlan` of runs.cuh, if the prefill kernel has covered some of a batch's pages
  int group;           // query heads per KV head
  float inverse_group;
} Targets;

#define NO_SOURCE 255

// A merge along a fixed tree, as folding.py plans it.
typedef struct {
  const float* states;  // [source][state_rows]
  float* folded;        // [slots][rows], for the rows from `first_row` on
  int state_rows, first_row, rows, width, slots;
  unsigned signature;
  unsigned char sources[STRIPES], targets[STRIPES];  // For each leaf, these give its input state and its output slot.
} Fold;

// GPU only: one rank's part of a sum. It covers `columns` of the result's columns, and counts as zero elsewhere.
typedef struct {
  const char* data;  // [rows][columns]
  int dtype, rows, first_column, columns;
} Addends;

#define MAX_PEERS 16

// GPU only: one rank's view of the mailboxes of the peers that it merges with.
typedef struct {
  char* mailboxes[MAX_PEERS];  // by rank; each is [parity][sender][slot_floats] of (value, step) pairs
  unsigned* counters;          // These count the finished steps, then the thread blocks that have read that count.
  const unsigned* failure;     // in host memory: the node's first COMBINE_ error, which ends every wait
  unsigned* outcome;           // in host memory: set to the error that spoiled this rank's result
  long long slot_floats, timeout_nanoseconds;
  int rank, size;
  int engine_ranks[MAX_PEERS];  // An error names a peer by this number.
} Peers;
