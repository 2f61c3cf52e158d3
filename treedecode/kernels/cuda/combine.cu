// One kernel merges states among peer GPUs. The other passes on states that go through the host.
// Both kernels give a thread four dims of a row.
#include "state.cuh"

struct Parameters {
  Output output;  // It is used when `merged` is null.
  const float* states;
  float* merged;
  int rows, width, next_starts_early;
  Peers peers;
};

constexpr int SLICED_FLOATS = 32 << 10;  // From this size on, each rank merges only a slice.

template <class Visit>
DEVICE void for_each_item(int first_row, int stop_row, int quads, Visit visit) {
  int threads = gridDim.x * blockDim.x;
  for (int item = first_row * quads + blockIdx.x * blockDim.x + threadIdx.x; item < stop_row * quads; item += threads)
    visit(item / quads, item % quads * 4);
}

DEVICE void deliver(const Parameters& parameters, int row, int dim, const State& state, unsigned signature) {
  int dims = parameters.width - STATE_TRAILER;
  if (parameters.merged) store_state(parameters.merged + row * parameters.width, dims, dim, state, signature);
  else finish(parameters.output, row, dim, state);
}

extern "C" __global__ void move_states(const __grid_constant__ Parameters parameters) {
  int dims = parameters.width - STATE_TRAILER;
  for_each_item(0, parameters.rows, dims / 4, [&](int row, int dim) {
    const float* first = parameters.states + row * parameters.width;
    State state = load_state_past_l1(first, dims, dim);
    deliver(parameters, row, dim, state, parameters.merged ? bits_of(first[dims + STATE_SIGNATURE]) : 0);
  });
}

// Every float travels in an 8-byte word with the step's number. Such a word arrives whole, so the receiver polls
// the data itself and no fence or flag is needed. Steps alternate between two mailboxes: a rank cannot be two
// steps ahead of a peer whose state it needs.
class Exchange {
  const Peers& peers;
  const unsigned step;

  DEVICE uint4* words(int receiver, int sender, int offset) const {
    return (uint4*)(peers.mailboxes[receiver] + ((step % 2 * peers.size + sender) * peers.slot_floats + offset) * 8);
  }

 public:
  DEVICE Exchange(const Peers& peers, unsigned step) : peers(peers), step(step) {}

  DEVICE void send(int receiver, int offset, const float4& x) const {
    const unsigned bits[] = {bits_of(x.x), bits_of(x.y), bits_of(x.z), bits_of(x.w)};
    UNROLL for (int i = 0; i < 2; i++)
      asm volatile("st.volatile.global.v4.u32 [%0], {%1,%3,%2,%3};" ::"l"(words(receiver, peers.rank, offset) + i),
                   "r"(bits[2 * i]), "r"(bits[2 * i + 1]), "r"(step));
  }

  // Returns whether all four floats have arrived.
  DEVICE bool try_receive(int sender, int offset, float4& x) const {
    uint4 got[2];
    UNROLL for (int i = 0; i < 2; i++)
      asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(got[i].x), "=r"(got[i].y), "=r"(got[i].z), "=r"(got[i].w)
                   : "l"(words(peers.rank, sender, offset) + i));
    x = {float_from(got[0].x), float_from(got[0].z), float_from(got[1].x), float_from(got[1].z)};
    return (got[0].y == step) & (got[0].w == step) & (got[1].y == step) & (got[1].w == step);
  }

  // Names the first of these senders whose floats have not come.
  DEVICE unsigned blame(int first, int stop, int offset) const {
    float4 unused;
    while (first + 1 < stop && try_receive(first, offset, unused)) first++;
    return BLAME(COMBINE_TIMED_OUT, peers.engine_ranks[first]);
  }

  // Repeats `attempt` until it succeeds, the time is up or the node has failed. Returns a COMBINE_ status.
  template <class Attempt>
  DEVICE unsigned wait_for(Attempt attempt) const {
    long long start = 0;
    for (unsigned tries = 1; !attempt(); tries++) {
      if (tries % 1024) continue;
      // The last attempt comes after this read: a rank that sends and then leaves has not failed.
      unsigned failure = *(const volatile unsigned*)peers.failure;
      if (!failure) failure = *(volatile unsigned*)peers.outcome;
      if (!start) start = nanoseconds();
      if (!failure && nanoseconds() - start > peers.timeout_nanoseconds) failure = COMBINE_TIMED_OUT;
      if (failure) return attempt() ? COMBINE_OK : failure;
    }
    return COMBINE_OK;
  }
};

// Merges four dims of a row over the ranks [first, stop), in rank order, so that every rank gets the same bits.
template <int AT_ONCE>
DEVICE unsigned gather(const Exchange& exchange, int first, int stop, int offset, int dims, int dim, unsigned signature,
                       State& state) {
  for (; first < stop; first += AT_ONCE) {
    float4 numerators[AT_ONCE], trailers[AT_ONCE];
    unsigned status = exchange.wait_for([&] {
      bool complete = true;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        int sender = min(first + i, stop - 1);
        complete &= exchange.try_receive(sender, offset + dim, numerators[i]);
        complete &= exchange.try_receive(sender, offset + dims, trailers[i]);
      }
      return complete;
    });
    if (status) return status == COMBINE_TIMED_OUT ? exchange.blame(first, stop, offset + dims) : status;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (bits_of(trailers[i].z) != signature) return COMBINE_MISMATCH;
      if (first + i < stop) state = merge(state, {trailers[i].x, trailers[i].y, numerators[i]});
    }
  }
  return COMBINE_OK;
}

// On a shared GPU the next kernel must not start early, because it could fill the SMs that a peer needs.
extern "C" __global__ void __launch_bounds__(256) merge_peers(const __grid_constant__ Parameters parameters) {
  __shared__ unsigned step;
  const Peers& peers = parameters.peers;
  int width = parameters.width, dims = width - STATE_TRAILER;
  if (parameters.next_starts_early) let_next_kernel_start();
  wait_for_previous_kernel();
  if (threadIdx.x == 0) step = __ldcg(peers.counters) + 1;
  unsigned signature = bits_of(__ldcg(parameters.states + dims + STATE_SIGNATURE));
  __syncthreads();

  Exchange exchange(peers, step);
  // Small states are sent to every rank, in one hop. Large ones use a reduce-scatter and an all-gather: two hops, but
  // the traffic does not grow with the ranks. The two hops use different rows of a sender's slot.
  bool sliced = parameters.rows * width >= SLICED_FLOATS;
  auto slice_start = [&](int rank) { return parameters.rows * rank / peers.size; };
  auto owner = [&](int row) { return ((row + 1) * peers.size - 1) / parameters.rows; };
  for_each_item(0, parameters.rows, width / 4, [&](int row, int dim) {
    float4 quad = __ldcg((const float4*)(parameters.states + row * width + dim));
    if (sliced) exchange.send(owner(row), row * width + dim, quad);
    else for (int rank = 0; rank < peers.size; rank++) exchange.send(rank, row * width + dim, quad);
  });

  unsigned status = COMBINE_OK;
  int first_own = sliced ? slice_start(peers.rank) : 0;
  int stop_own = sliced ? slice_start(peers.rank + 1) : parameters.rows;
  for_each_item(first_own, stop_own, dims / 4, [&](int row, int dim) {
    State state;
    if (!status) status = gather<4>(exchange, 0, peers.size, row * width, dims, dim, signature, state);
    if (status) state.denominator = not_a_number();
    deliver(parameters, row, dim, state, signature);
    for (int rank = 0; sliced && !status && rank < peers.size; rank++) {
      if (rank == peers.rank) continue;
      exchange.send(rank, row * width + dim, state.numerator);
      if (dim == 0) exchange.send(rank, row * width + dims, {state.max, state.denominator, float_from(signature), 0});
    }
  });
  if (status) *(volatile unsigned*)peers.outcome = status;
  for_each_item(0, sliced ? parameters.rows : 0, dims / 4, [&](int row, int dim) {
    if (first_own <= row && row < stop_own) return;
    State state;
    if (!status) status = gather<1>(exchange, owner(row), owner(row) + 1, row * width, dims, dim, signature, state);
    if (status) state.denominator = not_a_number();
    deliver(parameters, row, dim, state, signature);
  });
  if (status) *(volatile unsigned*)peers.outcome = status;
  if (threadIdx.x == 0 && atomicInc(peers.counters + 1, gridDim.x - 1) == gridDim.x - 1) peers.counters[0] = step;
}
