// The ranks of one node meet in shared memory: counters to wait on, and a tree merge of their states.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../formats.h"
#include "state.h"

#define SPIN_SECONDS 2e-3         // a step's usual wait is far shorter than going to sleep and waking
#define NAP_NANOSECONDS 200000000  // sleepers look at the failure word this often

typedef struct {
  _Alignas(64) atomic_uint value;
  atomic_uint sleepers;
} Counter;

typedef struct {
  Counter* failure;    // the first COMBINE_ error of any rank
  Counter* published;  // steps whose result is ready
  Counter* arrived;    // per rank: steps whose subtree is merged into its slot
  float* result;
  float* slots;  // per rank
  long long slot_floats;
  double timeout;
  int rank, size;
  unsigned steps;
} Node;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void td_signal(Counter* counter, unsigned value) {
  atomic_store(&counter->value, value);
  if (atomic_load(&counter->sleepers)) syscall(SYS_futex, &counter->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

// Waits until the counter holds `value`, and returns a COMBINE_ status.
int td_await(Counter* counter, unsigned value, Counter* failure, double timeout) {
  double start = now();
  for (;;) {
    // Read first: a rank that signals and then leaves must not be taken for one that never signalled.
    unsigned failed = atomic_load(&failure->value), seen = atomic_load(&counter->value);
    if (seen == value) return COMBINE_OK;
    if (failed) return failed;
    double waited = now() - start;
    if (waited > timeout) return COMBINE_TIMED_OUT;
    if (waited < SPIN_SECONDS) {
      sched_yield();
      continue;
    }
    atomic_fetch_add(&counter->sleepers, 1);
    syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, &(struct timespec){0, NAP_NANOSECONDS}, NULL, 0);
    atomic_fetch_sub(&counter->sleepers, 1);
  }
}

// Records a failure for the whole node, and returns the first one recorded.
int td_fail(Counter* failure, int status) {
  unsigned earlier = COMBINE_OK;
  return atomic_compare_exchange_strong(&failure->value, &earlier, status) ? status : (int)earlier;
}

static float* slot(const Node* node, int rank) { return node->slots + rank * node->slot_floats; }

// Leaves the node's merged state in the leader's slot. Lower ranks are always the left operand.
int td_node_reduce(Node* node, int rows, int width) {
  unsigned step = node->steps + 1;
  float* mine = slot(node, node->rank);
  for (int distance = 1; !(node->rank & distance) && node->rank + distance < node->size; distance *= 2) {
    int child = node->rank + distance;
    int status = td_await(&node->arrived[child], step, node->failure, node->timeout);
    if (!status) status = td_merge(mine, mine, slot(node, child), rows, width);
    if (status) return td_fail(node->failure, status);
  }
  td_signal(&node->arrived[node->rank], step);
  return COMBINE_OK;
}

// Makes the leader's slot every rank's result. One buffer is enough: the leader cannot get here again before
// every rank has joined the next step, and so has read this result.
int td_node_publish(Node* node, int rows, int width) {
  unsigned step = ++node->steps;
  if (node->rank > 0) {
    int status = td_await(node->published, step, node->failure, node->timeout);
    return status ? td_fail(node->failure, status) : COMBINE_OK;
  }
  memcpy(node->result, slot(node, 0), sizeof(float) * rows * width);
  td_signal(node->published, step);
  return COMBINE_OK;
}

typedef struct {
  Node* node;
  unsigned* outcome;
  int rows, width;
} NodeJob;

// The whole combine of a one-node job, as a CUDA host function. Its caller has long returned, so a failure
// yields NaN and is left in `outcome` for the next call.
void td_node_combine(const NodeJob* job) {
  int status = td_node_reduce(job->node, job->rows, job->width);
  if (!status) status = td_node_publish(job->node, job->rows, job->width);
  if (!status) return;
  *job->outcome = status;
  for (long i = 0; i < (long)job->rows * job->width; i++) job->node->result[i] = not_a_number();
}
