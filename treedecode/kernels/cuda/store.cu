// Appends tokens without attending. Each warp stores one key or value row.
#include "entries.cuh"

struct Parameters {
  Step step;
  Work work;
};

extern "C" __global__ void store(const __grid_constant__ Parameters parameters) {
  const Step& step = parameters.step;
  const Work& work = parameters.work;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Shard shard = read_shard(step, work);
  long long item = (long long)blockIdx.x * (blockDim.x / 32) + warp_index();
  int slot = shard.local_tokens + item / 2 / step.kv_heads;
  if (!shard.failed && slot < slots_after_store(shard, work.new_tokens))
    store_slot(step, work, shard, item / 2 % step.kv_heads, slot, item % 2);
}
