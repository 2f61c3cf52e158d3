// Prefill on Hopper, for 16-bit caches whose keys and values both have 64 or 128 dims.
//
// A producer warp loads two pages at a time with TMA. Two warpgroups compute 64 rows each. A warpgroup queues one
// step's scores with the previous step's value product, and does its softmax while the other's products run.
#include "barrier.cuh"
#include "prefill_softmax.cuh"
#include "wgmma.cuh"

constexpr int KEYS = 2 * PAGE_TOKENS, GROUP_THREADS = 128, LINE_BYTES = 128, LINES = KEY_BYTES / LINE_BYTES;
static_assert(KEY_DIM == VALUE_DIM && KEY_BYTES % LINE_BYTES == 0 && BLOCK_TILES % PAGE_TILES == 0);

// A ring of buffers for keys or for values. `turn` is the step's number.
struct Ring {
  Barrier filled[STAGES], emptied[STAGES];

  DEVICE void await_filled(int turn) { filled[turn % STAGES].wait(turn / STAGES % 2); }
  DEVICE void await_emptied(int turn) { emptied[turn % STAGES].wait(turn / STAGES % 2 ^ 1); }
  // Each thread arrives for itself, since each has read `pages_of`.
  DEVICE void release(int turn) { emptied[turn % STAGES].arrive(); }
};

// Describes a step's keys. If a step has only one page, it is loaded twice, and the second copy counts as stale.
struct alignas(16) Pages {
  int positions[2], unmasked, fresh_tokens;  // `fresh_tokens` is 0 after the last step.
};

typedef char Buffer[LINES][KEYS][LINE_BYTES];
__shared__ Ring key_ring, value_ring;
__shared__ Pages pages_of[STAGES];
extern __shared__ __align__(1024) Buffer buffers[];  // STAGES of keys, then of values

DEVICE Buffer& buffer_of(int turn, bool is_value) { return buffers[is_value * STAGES + turn % STAGES]; }

// The tensor map sees the pool as [tile][token of keys, then of values][dim].
DEVICE void copy_pages(const Parameters& parameters, const int (&tiles)[2], int turn, bool is_value, Barrier& barrier) {
  barrier.arrive_and_expect(sizeof(Buffer));
  UNROLL for (int page = 0; page < 2; page++)
    UNROLL for (int line = 0; line < LINES; line++)
      asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   " [%0], [%1, {%2,%3,%4}], [%5];"
                   ::"r"(shared_address(buffer_of(turn, is_value)[line][page * PAGE_TOKENS])),
                   "l"(parameters.tensor_map),
                   "r"(64 * line), "r"(is_value * TILE_TOKENS), "r"(tiles[page]), "r"(barrier.address()) : "memory");
}

DEVICE void bring_pages(const Parameters& parameters) {
  KeyWalk<PAGE_TOKENS> walk(parameters);
  auto pool_tile = [&] {
    const char* address = tile_address(parameters.step, parameters.work.shard.blocks, blockIdx.z, walk.tile);
    return (int)((unsigned long long)(address - parameters.step.pool) / TILE_BYTES);
  };
  for (int turn = 0;; turn++) {
    Pages pages = {};
    int tiles[2];
    if (walk.next()) {
      tiles[0] = tiles[1] = pool_tile();
      pages = {{walk.position, 0}, walk.unmasked, min(-walk.position, PAGE_TOKENS)};
      bool two = walk.next();
      pages.unmasked &= two && walk.unmasked;
      if (two) {
        tiles[1] = pool_tile(), pages.positions[1] = walk.position;
        pages.fresh_tokens += min(-walk.position, PAGE_TOKENS);
      }
    }
    key_ring.await_emptied(turn);
    if (lane_index() == 0) {
      pages_of[turn % STAGES] = pages;
      if (pages.fresh_tokens) copy_pages(parameters, tiles, turn, false, key_ring.filled[turn % STAGES]);
      else key_ring.filled[turn % STAGES].arrive();
    }
    if (!pages.fresh_tokens) return;
    value_ring.await_emptied(turn);
    if (lane_index() == 0) copy_pages(parameters, tiles, turn, true, value_ring.filled[turn % STAGES]);
  }
}

class Group {
  enum { TURN_BARRIERS = 1, CLEARING_BARRIER = 3 };
  const int index;
  ThreadRows<KEYS> rows;
  float scores[KEYS / 8][4];
  unsigned weights[KEYS / 16][4];

  DEVICE void await_tensor_cores() { asm volatile("bar.sync %0, 256;" ::"r"(TURN_BARRIERS + index) : "memory"); }
  DEVICE void pass_tensor_cores() { asm volatile("bar.arrive %0, 256;" ::"r"(TURN_BARRIERS + 1 - index) : "memory"); }

  DEVICE Pages await_keys(int turn) {
    key_ring.await_filled(turn);
    Pages pages = pages_of[turn % STAGES];
    // The shuffles tell the compiler that the values are warp-uniform.
    pages.unmasked = __shfl_sync(ALL_LANES, pages.unmasked, 0);
    pages.fresh_tokens = __shfl_sync(ALL_LANES, pages.fresh_tokens, 0);
    return pages;
  }

  DEVICE void queue_scores(int turn) {
    unsigned long long keys = describe_matrix(shared_address(buffer_of(turn, false)), 16);
    begin_products(scores);
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++)
      wgmma<false>(scores, rows.queries[k], keys + (k / 4 * KEYS * LINE_BYTES + k % 4 * 32) / 16, k > 0);
    end_products();
  }

  DEVICE void queue_values(int turn) {
    unsigned long long values = describe_matrix(shared_address(buffer_of(turn, true)), KEYS * LINE_BYTES);
    begin_products(rows.numerator);
    UNROLL for (int k = 0; k < KEYS / 16; k++) wgmma<true>(rows.numerator, weights[k], values + k * LINE_BYTES, true);
    end_products();
  }

  // Both groups clear the stale values, since zero times a NaN is still NaN. Only the last step can have any.
  DEVICE void clear_stale_values(int turn, int fresh_tokens) {
    for (int line = 0; line < LINES; line++)
      for (int i = fresh_tokens * LINE_BYTES / 16 + threadIdx.x - GROUP_THREADS; i < KEYS * LINE_BYTES / 16;
           i += 2 * GROUP_THREADS)
        ((uint4*)buffer_of(turn, true)[line])[i] = {};
    fence_shared_for_async();
    asm volatile("bar.sync %0, 256;" ::"n"((int)CLEARING_BARRIER) : "memory");
  }

 public:
  DEVICE Group(const Parameters& parameters, int warp) : index(warp / 4), rows(parameters, warp) {}

  DEVICE void run() {
    Pages pages = await_keys(0);
    if (pages.fresh_tokens) {
      queue_scores(0);
      await_products<0>(scores);
      key_ring.release(0);
      rows.soften(scores, pages.positions, pages.unmasked, nullptr);
      rows.prepare(scores, weights);
      if (index == 1) pass_tensor_cores();

      int turn = 0, fresh_tokens = pages.fresh_tokens;
      for (pages = await_keys(1); pages.fresh_tokens; turn++) {
        value_ring.await_filled(turn);
        await_tensor_cores();
        queue_scores(turn + 1);
        queue_values(turn);
        pass_tensor_cores();
        await_products<1>(scores);
        key_ring.release(turn + 1);
        rows.soften(scores, pages.positions, pages.unmasked, nullptr);
        fresh_tokens = pages.fresh_tokens;
        pages = await_keys(turn + 2);  // Its loop also keeps the assembler from moving the next wait above the softmax.
        await_products<0>(rows.numerator);
        value_ring.release(turn);
        rows.prepare(scores, weights);
      }
      if (index == 0) await_tensor_cores();  // This consumes the other group's last signal.
      value_ring.await_filled(turn);
      if (fresh_tokens < KEYS) clear_stale_values(turn, fresh_tokens);
      queue_values(turn);
      await_products<0>(rows.numerator);
    }
    rows.deliver();
  }
};

extern "C" __global__ void __launch_bounds__(3 * GROUP_THREADS, 1)
    prefill(const __grid_constant__ Parameters parameters) {
  if (threadIdx.x < 2 * STAGES) {
    Ring& ring = threadIdx.x % 2 ? value_ring : key_ring;
    ring.filled[threadIdx.x / 2].start(1), ring.emptied[threadIdx.x / 2].start(2 * GROUP_THREADS);
    fence_shared_for_async();
  }
  __syncthreads();
  int warp = warp_index();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0) bring_pages(parameters);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Group(parameters, warp - 4).run();
  }
}
