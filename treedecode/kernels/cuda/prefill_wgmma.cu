// The prefill kernel of Hopper, for 16-bit and 8-bit caches. key_feed.cuh brings the keys and values, and GROUPS groups
// of four warps consume them.
#include "key_feed.cuh"
#include "prefill_softmax.cuh"

typedef Matrix<KEY_DIM, BLOCK_ROWS> QueryBuffer;
constexpr int THREADS = 32 * PRODUCER_WARPS + GROUPS * GROUP_THREADS;
// The producer gives up registers, and the consumers take them.
constexpr int ALL_REGISTERS = (64 << 10) / THREADS / 8 * 8 * THREADS;
constexpr int CONSUMER_REGISTERS =
    (ALL_REGISTERS - 32 * PRODUCER_WARPS * PRODUCER_REGISTERS) / (GROUPS * GROUP_THREADS);
static_assert(BLOCK_ROWS == (WIDE ? 64 : 64 * GROUPS));

// These are the named barriers. The first two kinds have one for each group.
enum { TURN_BARRIERS = 1, QUERY_BARRIERS = 4, WEIGHTS_WRITTEN = 7, WEIGHTS_READ, REPAIR_BARRIER };

DEVICE void sync_groups(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
DEVICE void signal_group(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }

// A group's rows and its two products.
class Products {
  unsigned queries[SHARED_QUERIES ? 1 : KEY_DIM / 16][4];
  const int warp, first_dim;

  static DEVICE QueryBuffer& query_buffer() { return *(QueryBuffer*)(shared_bytes + RING_BYTES); }

 public:
  ThreadRows<GROUP_DIMS> rows;
  Scores scores;
  WeightOperands weights;

  DEVICE Products(const Task& task, int warp, int first_dim)
      : warp(warp), first_dim(first_dim), rows(task, warp, first_dim) {}

  DEVICE void load_queries() {
#if SHARED_QUERIES
    auto chunk = [&](int r, int i) -> uint4& {
      const unsigned row = 16 * warp + lane_index() / 4;
      return (&query_buffer().chunk(row, 4 * (i % 2) + rows.t))[QueryBuffer::shift(8 * r, i / 2 * LINE_DIMS)];
    };
    rows.load<4>(
        [&](int r, int i, const char* address) {
          // Padding rows get zeros. Every SM would ask L2 for the same line for each of them.
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                       ::"r"(shared_address(&chunk(r, i))), "l"(address), "r"(rows.has_row(r) ? 16 : 0));
        },
        [&](int r, int i, const unsigned (&words)[4]) { chunk(r, i) = {words[0], words[1], words[2], words[3]}; });
    asm volatile("cp.async.wait_all;" ::: "memory");
    fence_shared_for_async();
    asm volatile("bar.sync %0, 128;" ::"r"(QUERY_BARRIERS + warp / 4) : "memory");
#else
    rows.load_operands(queries);
    pin(queries);
#endif
  }

  DEVICE void queue_scores(unsigned turn) {
    const unsigned long long keys = key_buffer(turn).describe(), own = query_buffer().describe(warp / 4 * 64);
    begin_products(scores);
    UNROLL for (int dim = 0; dim < KEY_DIM; dim += 16) {
      const unsigned long long b = keys + KeyBuffer::shift(0, dim);
      const unsigned long long a = own + QueryBuffer::shift(0, dim);
      if constexpr (SHARED_QUERIES) Wgmma<KEYS_PER_STEP>::times_keys(scores, a, b, dim > 0);
      else Wgmma<KEYS_PER_STEP>::times_keys(scores, queries[dim / 16], b, dim > 0);
    }
    end_products();
  }

  DEVICE void queue_values(unsigned turn) {
    constexpr int FIRST = GROUP_DIMS < 128 ? GROUP_DIMS : 128, REST = GROUP_DIMS - FIRST;
    const unsigned long long values = value_buffer(turn).describe(0, first_dim);
    pin(weights);
    begin_products(rows.numerator);
    UNROLL for (int k = 0; k < STEP_TILES; k++) {
      Wgmma<FIRST>::times_values(rows.numerator, weights[k], values + ValueBuffer::shift(16 * k, 0));
      if (REST)
        Wgmma<REST ? REST : 16>::times_values(rows.numerator + (REST ? FIRST / 8 : 0), weights[k],
                                              values + ValueBuffer::shift(16 * k, FIRST));
    }
    end_products();
  }

  DEVICE void soften(unsigned turn) { rows.soften(scores, keys_of(turn), uniform(keys_of(turn).unmasked)); }
};

// Returns whether this is the task's last step.
DEVICE bool await_keys(unsigned turn) {
  key_ring.await_filled(turn);
  return uniform(keys_of(turn).is_last);
}

#if KEY_DIM <= 256 && VALUE_DIM <= 256
// Each group has 64 rows of its own. It queues one step's scores with the previous step's value product, and does its
// softmax while the next group's products run.
class Consumer {
  const int warp, group;
  unsigned turn = 0;
  bool takes_turns;

  DEVICE void await_tensor_cores() const { if (takes_turns) sync_groups(TURN_BARRIERS + group); }
  DEVICE void pass_tensor_cores() const { if (takes_turns) signal_group(TURN_BARRIERS + (group + 1) % GROUPS); }

  // A group without rows only keeps the barriers going.
  DEVICE void stand_by() {
    bool is_last = await_keys(turn);
    for (key_ring.release(turn);; turn++) {
      const bool has_next = !is_last;
      if (has_next) {
        await_tensor_cores();
        pass_tensor_cores();
        is_last = await_keys(turn + 1);
        key_ring.release(turn + 1);
      }
      value_ring.await_filled(turn);
      value_ring.release(turn);
      if (!has_next) break;
    }
    turn++;
  }

 public:
  DEVICE Consumer(int warp) : warp(warp), group(warp / 4) {
    if (group == GROUPS - 1) signal_group(TURN_BARRIERS);
  }
  DEVICE ~Consumer() {
    if (group == 0) sync_groups(TURN_BARRIERS);
  }

  DEVICE void attend(const Task& task) {
    const int busy_groups = uniform(divide_up(task.stop_row - task.first_row, 64));
    takes_turns = busy_groups > 1;
    if (group >= busy_groups) return stand_by();
    Products own(task, warp, 0);
    own.load_queries();
    own.rows.clear();
    bool is_last = await_keys(turn);
    own.queue_scores(turn);
    await_products<0>(own.scores);
    key_ring.release(turn);
    own.soften(turn);
    round_weights(own.scores, own.weights);
    for (; !is_last; turn++) {
      is_last = await_keys(turn + 1);
      await_tensor_cores();
      own.queue_scores(turn + 1);
      value_ring.await_filled(turn);
      own.queue_values(turn);
      pass_tensor_cores();
      await_products<1>(own.scores);
      key_ring.release(turn + 1);
      own.soften(turn + 1);
      value_ring.await_filled(turn);  // Its loop keeps the assembler from moving the next wait above the softmax.
      await_products<0>(own.rows.numerator);
      value_ring.release(turn);
      own.rows.rescale();
      round_weights(own.scores, own.weights);
    }
    value_ring.await_filled(turn);
    own.queue_values(turn);
    await_products<0>(own.rows.numerator);
    value_ring.release(turn++);
    own.rows.deliver();
    if (__builtin_expect(own.rows.has_non_finite(), 0)) own.rows.repair();
  }
};

#else
// The sums of 64 wide rows fill the registers of two groups, so each takes half of the values' dims. The first group
// computes the weights, and hands them to the second, thread by thread.
class Consumer {
  struct Handover {
    uint4 weights[STEP_TILES][GROUP_THREADS];
    float2 decay[GROUP_THREADS];
  };
  const int warp, thread = threadIdx.x % GROUP_THREADS;
  Handover& handover = *(Handover*)(shared_bytes + RING_BYTES + sizeof(QueryBuffer));
  unsigned turn = 0;

  template <class Write>
  static DEVICE void send(Write write) { sync_groups(WEIGHTS_READ), write(), signal_group(WEIGHTS_WRITTEN); }
  template <class Read>
  static DEVICE void receive(Read read) { sync_groups(WEIGHTS_WRITTEN), read(), signal_group(WEIGHTS_READ); }

  DEVICE void add_values(Products& own) {
    own.rows.rescale();
    if (!ONE_RING) value_ring.await_filled(turn);
    own.queue_values(turn);
    await_products<0>(own.rows.numerator);
    (ONE_RING ? key_ring : value_ring).release(turn++);
  }

  DEVICE void lead(Products& own) {
    auto& rows = own.rows;
    own.load_queries();
    rows.clear();
    for (bool is_last = false; !is_last; add_values(own)) {
      is_last = await_keys(turn);
      own.queue_scores(turn);
      await_products<0>(own.scores);
      if (!ONE_RING) key_ring.release(turn);
      own.soften(turn);
      round_weights(own.scores, own.weights);
      send([&] {
        UNROLL for (int k = 0; k < STEP_TILES; k++)
          handover.weights[k][thread] = {own.weights[k][0], own.weights[k][1], own.weights[k][2], own.weights[k][3]};
        handover.decay[thread] = {rows.decay[0], rows.decay[1]};
      });
    }
    const float4 sums = {rows.max[0], rows.max[1], rows.denominator[0], rows.denominator[1]};
    send([&] { ((float4*)handover.weights)[thread] = sums; });
  }

  DEVICE void follow(Products& own) {
    auto& rows = own.rows;
    rows.clear();
    for (bool is_last = false; !is_last; add_values(own)) {
      is_last = await_keys(turn);
      if (!ONE_RING) key_ring.release(turn);
      receive([&] {
        UNROLL for (int k = 0; k < STEP_TILES; k++) {
          const uint4 words = handover.weights[k][thread];
          UNROLL for (int i = 0; i < 4; i++) own.weights[k][i] = word(words, i);
        }
        rows.decay[0] = handover.decay[thread].x, rows.decay[1] = handover.decay[thread].y;
      });
    }
    receive([&] {
      const float4 sums = ((const float4*)handover.weights)[thread];
      rows.max[0] = sums.x, rows.max[1] = sums.y, rows.denominator[0] = sums.z, rows.denominator[1] = sums.w;
    });
  }

  // A repair changes a row's maximum, so both groups make it or neither does.
  static DEVICE bool in_either_group(int flag) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, 256, p; selp.s32 %0, 1, 0, p; }"
                 : "+r"(flag) : "n"((int)REPAIR_BARRIER) : "memory");
    return flag;
  }

 public:
  DEVICE Consumer(int warp) : warp(warp) {
    if (warp >= 4) signal_group(WEIGHTS_READ);
  }
  DEVICE ~Consumer() {
    if (warp < 4) sync_groups(WEIGHTS_READ);
  }

  DEVICE void attend(const Task& task) {
    Products own(task, warp % 4, warp / 4 * GROUP_DIMS);
    if (warp < 4) lead(own);
    else follow(own);
    own.rows.deliver();
    if (__builtin_expect(in_either_group(own.rows.has_non_finite()), 0)) own.rows.repair();
  }
};
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill(const __grid_constant__ Parameters parameters) {
  const int warp = warp_index();
  if (warp == 1) start_rings();
  if (!QUANTIZED && threadIdx.x < 2)
    asm volatile("prefetch.tensormap [%0];" ::"l"(parameters.tensor_maps[threadIdx.x]));
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (threadIdx.x == 0) Task::start(parameters);
  __syncthreads();
  if (warp < PRODUCER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(parameters, warp);
    if (threadIdx.x == 0) Task::finish(parameters);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    Consumer consumer(warp - PRODUCER_WARPS);
    for_each_task(parameters, [&](const Task& task) { consumer.attend(task); });
  }
}
