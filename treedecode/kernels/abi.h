// Structures and constants that the C kernels, the CUDA kernels and abi.py share.
#pragma once

#define PAGE_TOKENS 64  // the unit dealt to ranks
#define TILE_TOKENS 16  // the unit of storage and of work: one KV head, keys then values then scales
#define PAGE_TILES (PAGE_TOKENS / TILE_TOKENS)
#define BLOCK_BYTES 65536  // the unit of allocation; holds a whole number of tiles

#define STRIPES 128  // page p of a reproducible sequence belongs to stripe p % STRIPES, whose sums are its own

// A state row is the numerator, padded with zeros, followed by these words.
#define STATE_MAX 0
#define STATE_DENOMINATOR 1
#define STATE_SIGNATURE 2  // raw bits that identify the request, so that ranks notice when theirs differ
#define STATE_TRAILER 4

// The maximum of an empty state. Unlike -inf it gives no NaN in `a - b`, and no finite score lies below it.
#define LOWEST (-3.402823466e+38f)

enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT8, FLOAT8_E4M3, BOOL, INT32, INT64 };

// Why a combine failed.
enum { COMBINE_OK, COMBINE_TIMED_OUT, COMBINE_MISMATCH, COMBINE_PEER_LEFT };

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
  int reserved;          // graph replays may grow `length` up to this
  int failed;            // set by a replay that went past `reserved`; every later one yields NaN
  int kept_from;         // tokens before this have been dropped, and their blocks must not be read
} Shard;

// One sequence's share of a step.
typedef struct {
  Shard shard;
  Shard* live;  // in a CUDA graph: read and advanced in place of `shard`, because a replay runs no host code
  Array q, k, v;
  int query_tokens;
  int new_tokens;    // k and v are stored first, at positions from `length`
  int later_tokens;  // keys that follow the last query; not 0 when a long call is cut into slices
  int first_row;     // of this sequence in the result, which has a row per query token and head
} Work;

// A sequence's own options.
typedef struct {
  Array mask;    // [query tokens, heads, mask_keys]
  Array blocks;  // [query blocks from that of the first query, 1, key blocks]
  Vector depths;
  int mask_keys, block_size;
  int earlier_tokens;  // queries of the same call that earlier slices have had
  int unused;
} Sight;

#define HIDDEN_WEIGHT (-1.0f)

// Where the softmax weights of the keys [start, stop) go, as [row][key].
typedef struct {
  float* data;
  const float* lse;
  int start, stop;
} Weights;

// Where finished rows go. `lse` may be null.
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
  int count;      // of Work entries
  int window;     // or 0
  float softcap;  // or 0
  Vector alibi, sinks;
} Step;

// GPU only: where a step's results and its blocks' partial states go.
typedef struct {
  Output output;  // used when `states` is null
  float* states;
  float* partials;     // two slots per thread block
  unsigned* counters;  // one per thread block and one more; all zero between launches
  int group;           // query heads per KV head
  float inverse_group;
} Targets;

#define NO_SOURCE 255

// A merge along a fixed tree, as folding.py plans it.
typedef struct {
  const float* states;  // [source][state_rows], with `heads` rows for each token
  float* folded;        // [slots][rows], with `all_heads` rows for each token, from `first_row` on
  int state_rows, first_row, rows, width;
  int first_head, heads, all_heads, slots;
  unsigned signature;
  int unused;
  unsigned char sources[STRIPES], targets[STRIPES];  // by leaf: its state, and the slot that it goes into
} Fold;

#define MAX_PEERS 16

// GPU only: one rank's view of its node's mailboxes.
typedef struct {
  char* mailboxes[MAX_PEERS];  // by node rank; each is [parity][sender][slot_floats] of (value, step) pairs
  unsigned* counters;          // steps finished, then thread blocks that have read that
  const unsigned* failure;     // in host memory: the node's first COMBINE_ error, which ends every wait
  unsigned* outcome;           // in host memory: set to the error that spoiled this rank's result
  long long slot_floats, timeout_nanoseconds;
  int rank, size;
} Peers;
