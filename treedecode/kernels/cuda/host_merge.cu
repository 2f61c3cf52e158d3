// Asks the host to merge states between nodes, waits for it, and finishes the rows. One thread block runs this.
#include "state.cuh"

// This lies in host memory. The two sides write to different cache lines.
struct Mailslot {
  unsigned asked, job, unused[30], answered;
};

struct Parameters {
  Output output;
  const float* states;  // In host memory.
  int rows, width, job;
  volatile Mailslot* mailslot;
  const volatile unsigned* failure;  // These two are as in `Peers`.
  volatile unsigned* outcome;
  long long timeout_nanoseconds;
};

DEVICE unsigned ask_host(const Parameters& parameters) {
  volatile Mailslot& mailslot = *parameters.mailslot;
  unsigned number = mailslot.answered + 1;
  mailslot.job = parameters.job;
  __threadfence_system();
  mailslot.asked = number;
  long long start = nanoseconds();
  for (unsigned tries = 1; mailslot.answered != number; tries++) {
    if (tries % 64) continue;
    // The last look comes after these reads: a rank that has answered and then leaves has not failed.
    unsigned failure = *parameters.failure ? *parameters.failure : *parameters.outcome;
    if (!failure && nanoseconds() - start > parameters.timeout_nanoseconds) failure = COMBINE_TIMED_OUT;
    if (failure && mailslot.answered != number) return *parameters.outcome = failure;
  }
  __threadfence_system();
  return COMBINE_OK;
}

extern "C" __global__ void __launch_bounds__(1024) merge_on_host(const __grid_constant__ Parameters parameters) {
  bool failed = __syncthreads_or(threadIdx.x == 0 && ask_host(parameters));
  int dims = parameters.width - STATE_TRAILER;
  for (int item = threadIdx.x; item < parameters.rows * (dims / 4); item += blockDim.x) {
    int row = item / (dims / 4), dim = item % (dims / 4) * 4;
    const float* states = parameters.states + row * parameters.width;
    float2 trailer = __ldcv((const float2*)(states + dims));
    finish(parameters.output, row, dim, {trailer.x, failed ? not_a_number() : trailer.y, __ldcv((const float4*)(states + dim))});
  }
}
