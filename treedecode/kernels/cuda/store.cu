// Appends tokens without attending. Each warp stores one key or value row.
#include "cache.cuh"

struct Parameters {
  Step step;
  Work work;
};

extern "C" __global__ void store(const __grid_constant__ Parameters parameters) {
  const Step& step = parameters.step;
  const Work& work = parameters.work;
  long long item = (long long)blockIdx.x * (blockDim.x / 32) + warp_index();
  int slot = work.shard.local_tokens + item / 2 / step.kv_heads;
  if (slot < slots_after_store(work.shard, work.new_tokens))
    store_slot(step, work, work.shard, item / 2 % step.kv_heads, slot, item % 2);
}
