// Chooses a token's TOP_K of the EXPERTS, and weighs them by the softmax of the router's logits. A warp has one token.
#include "model.cuh"

struct Parameters {
  const float* logits;
  Route* routes;
  int among_chosen;  // If set, the weights of the chosen experts add up to 1.
};

static_assert(TOP_K <= 32);

extern "C" __global__ void route(const __grid_constant__ Parameters parameters) {
  constexpr int EACH = divide_up(EXPERTS, 32);
  let_next_kernel_start();
  wait_for_previous_kernel();
  float logits[EACH], largest = 0, all = 0;
  UNROLL for (int i = 0; i < EACH; i++) {
    int expert = 32 * i + lane_index();
    logits[i] = expert < EXPERTS ? __ldcg(parameters.logits + blockIdx.x * EXPERTS + expert) : minus_infinity();
  }
  Route mine = {0, 0};
  for (int place = 0; place < TOP_K; place++) {
    float best = minus_infinity();
    int expert = 0;  // It stays valid if all logits are NaN.
    UNROLL for (int i = 0; i < EACH; i++)
      if (logits[i] > best) best = logits[i], expert = 32 * i + lane_index();
    UNROLL for (int distance = 16; distance; distance /= 2) {
      float other = from_lane_xor(best, distance);
      int other_expert = from_lane_xor(expert, distance);
      if (other > best || (other == best && other_expert < expert)) best = other, expert = other_expert;
    }
    if (place == 0) {
      largest = best;
      UNROLL for (float logit : logits) all += exponential(logit - largest);
    }
    if (place == lane_index()) mine = {expert, exponential(best - largest)};
    UNROLL for (int i = 0; i < EACH; i++)
      if (32 * i + lane_index() == expert) logits[i] = minus_infinity();
  }
  all = warp_sum(all);
  float chosen = warp_sum(mine.weight);
  mine.weight /= parameters.among_chosen && all == all ? chosen : all;  // A NaN among the logits must show.
  if (lane_index() < TOP_K) parameters.routes[blockIdx.x * TOP_K + lane_index()] = mine;
}
