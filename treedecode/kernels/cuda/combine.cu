// The node level of the tree on the GPU, and the last step of a combine that went through the host.
// Both kernels give a thread four dims of a row.
#include "state.cuh"

struct Parameters {
  Output output;  // used when `merged` is null
  const float* states;
  float* merged;
  int rows, width;
  Peers peers;
};

template <class Visit>
DEVICE void for_each_item(const Parameters& parameters, Visit visit) {
  int quads = (parameters.width - STATE_TRAILER) / 4;
  for (int item = blockIdx.x * blockDim.x + threadIdx.x; item < parameters.rows * quads; item += gridDim.x * blockDim.x)
    visit(item / quads, item % quads * 4);
}

extern "C" __global__ void finish_states(const __grid_constant__ Parameters parameters) {
  for_each_item(parameters, [&](int row, int dim) {
    const float* states = parameters.states + row * parameters.width;
    finish(parameters.output, row, dim, load_state_past_l1(states, parameters.width - STATE_TRAILER, dim));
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

  static DEVICE long long now() {
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  }

 public:
  DEVICE Exchange(const Peers& peers, unsigned step) : peers(peers), step(step) {}

  DEVICE void send(int offset, const float4& x) const {
    const unsigned bits[] = {bits_of(x.x), bits_of(x.y), bits_of(x.z), bits_of(x.w)};
    for (int receiver = 0; receiver < peers.size; receiver++)
      UNROLL for (int i = 0; i < 2; i++)
        asm volatile("st.volatile.global.v4.u32 [%0], {%1,%3,%2,%3};" ::"l"(words(receiver, peers.rank, offset) + i),
                     "r"(bits[2 * i]), "r"(bits[2 * i + 1]), "r"(step));
  }

  // Returns whether all four floats have come.
  DEVICE bool try_receive(int sender, int offset, float4& x) const {
    uint4 got[2];
    UNROLL for (int i = 0; i < 2; i++)
      asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(got[i].x), "=r"(got[i].y), "=r"(got[i].z), "=r"(got[i].w)
                   : "l"(words(peers.rank, sender, offset) + i));
    x = {float_from(got[0].x), float_from(got[0].z), float_from(got[1].x), float_from(got[1].z)};
    return (got[0].y == step) & (got[0].w == step) & (got[1].y == step) & (got[1].w == step);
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
      if (!start) start = now();
      if (!failure && now() - start > peers.timeout_nanoseconds) failure = COMBINE_TIMED_OUT;
      if (failure) return attempt() ? COMBINE_OK : failure;
    }
    return COMBINE_OK;
  }
};

// Merges four dims of a row over all ranks, in rank order, so that every rank gets the same bits.
DEVICE unsigned gather(const Exchange& exchange, int ranks, int offset, int dims, int dim, unsigned signature,
                       State& state) {
  constexpr int AT_ONCE = 4;
  for (int first = 0; first < ranks; first += AT_ONCE) {
    float4 numerators[AT_ONCE], trailers[AT_ONCE];
    unsigned status = exchange.wait_for([&] {
      bool complete = true;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        int sender = min(first + i, ranks - 1);
        complete &= exchange.try_receive(sender, offset + dim, numerators[i]);
        complete &= exchange.try_receive(sender, offset + dims, trailers[i]);
      }
      return complete;
    });
    if (status) return status;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (bits_of(trailers[i].z) != signature) return COMBINE_MISMATCH;
      if (first + i < ranks) state = merge(state, {trailers[i].x, trailers[i].y, numerators[i]});
    }
  }
  return COMBINE_OK;
}

// This kernel never lets the next one start early: on a shared GPU, that one could fill the SMs that a peer needs.
extern "C" __global__ void __launch_bounds__(256) combine_peers(const __grid_constant__ Parameters parameters) {
  __shared__ unsigned step;
  const Peers& peers = parameters.peers;
  int width = parameters.width, dims = width - STATE_TRAILER;
  wait_for_previous_kernel();
  if (threadIdx.x == 0) step = __ldcg(peers.counters) + 1;
  unsigned signature = bits_of(__ldcg(parameters.states + dims + STATE_SIGNATURE));
  __syncthreads();

  Exchange exchange(peers, step);
  int quads = parameters.rows * width / 4;
  for (int quad = blockIdx.x * blockDim.x + threadIdx.x; quad < quads; quad += gridDim.x * blockDim.x)
    exchange.send(4 * quad, __ldcg((const float4*)parameters.states + quad));

  unsigned status = COMBINE_OK;
  for_each_item(parameters, [&](int row, int dim) {
    State state;
    if (!status) status = gather(exchange, peers.size, row * width, dims, dim, signature, state);
    if (status) state.denominator = not_a_number();
    if (parameters.merged) store_state(parameters.merged + row * width, dims, dim, state, signature);
    else finish(parameters.output, row, dim, state);
  });
  if (status) *(volatile unsigned*)peers.outcome = status;
  if (threadIdx.x == 0 && atomicInc(peers.counters + 1, gridDim.x - 1) == gridDim.x - 1) peers.counters[0] = step;
}
