// Merges the states of a node's ranks along a tree in shared memory, synchronized by counters.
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

#define SLICED_FLOATS (32 << 10)   // From this size on, every rank merges a slice.
#define NAP_NANOSECONDS 200000000  // Sleeping ranks check the failure word this often.

double td_spin_seconds = 2e-3;  // A step's usual wait is far shorter than going to sleep and waking.

typedef struct {
  _Alignas(64) atomic_uint value;
  atomic_uint sleepers;
} Counter;

typedef struct {
  Counter* failure;    // the first COMBINE_ error of any rank
  Counter* published;  // steps whose result is ready
  Counter* arrived;    // Each rank counts twice per step, the second time after its share of the merge.
  float* result;
  float* slots;  // per rank
  const int* engine_ranks;  // An error names a rank by this number.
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

// Waits until the counter has reached `value`, and returns a COMBINE_ status.
int td_await(Counter* counter, unsigned value, Counter* failure, double timeout) {
  double start = now();
  for (;;) {
    // Read first: a rank that signals and then leaves must not be taken for one that never signalled.
    unsigned failed = atomic_load(&failure->value), seen = atomic_load(&counter->value);
    if ((int)(seen - value) >= 0) return COMBINE_OK;
    if (failed) return failed;
    double waited = now() - start;
    if (waited > timeout) return COMBINE_TIMED_OUT;
    if (waited < td_spin_seconds) {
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

// Records a failure. One that is a timeout names the first rank that has not joined the step, if it is on this node.
static int fail(const Node* node, int status, unsigned joined) {
  for (int rank = 0; status == COMBINE_TIMED_OUT && rank < node->size; rank++)
    if ((int)(atomic_load(&node->arrived[rank].value) - joined) < 0) status = BLAME(status, node->engine_ranks[rank]);
  return td_fail(node->failure, status);
}

static int merge_subtree(const Node* node, unsigned done, int rows, int width) {
  float* mine = slot(node, node->rank);
  int status = COMBINE_OK;
  for (int distance = 1; !status && !(node->rank & distance) && node->rank + distance < node->size; distance *= 2) {
    status = td_await(&node->arrived[node->rank + distance], done, node->failure, node->timeout);
    if (!status) status = td_merge(mine, mine, slot(node, node->rank + distance), rows, width);
  }
  return status;
}

static int await_all(const Node* node, unsigned value) {
  int status = COMBINE_OK;
  for (int rank = 0; !status && rank < node->size; rank++)
    status = td_await(&node->arrived[rank], value, node->failure, node->timeout);
  return status;
}

static int merge_slice(const Node* node, unsigned done, int rows, int width) {
  long first = (long)rows * node->rank / node->size, count = (long)rows * (node->rank + 1) / node->size - first;
  float* merged = slot(node, 0) + first * width;
  int status = await_all(node, done - 1);
  for (int rank = 1; !status && rank < node->size; rank++)
    status = td_merge(merged, merged, slot(node, rank) + first * width, count, width);
  return status;
}

// Leaves the node's merged state in the leader's slot. Lower ranks are always the left operand.
int td_node_reduce(Node* node, int rows, int width) {
  unsigned done = 2 * (node->steps + 1);
  td_signal(&node->arrived[node->rank], done - 1);
  int sliced = rows * width >= SLICED_FLOATS, status = (sliced ? merge_slice : merge_subtree)(node, done, rows, width);
  if (!status) td_signal(&node->arrived[node->rank], done);
  if (!status && sliced && node->rank == 0) status = await_all(node, done);
  return status ? fail(node, status, done - 1) : COMBINE_OK;
}

// Makes the leader's slot every rank's result. One buffer is enough: the leader cannot get here again before
// every rank has joined the next step, and so has read this result.
int td_node_publish(Node* node, int rows, int width) {
  unsigned step = ++node->steps;
  if (node->rank > 0) {
    // The leader's own wait must end first, since only that can name another node.
    int status = td_await(node->published, step, node->failure, 1.05 * node->timeout + 0.5);
    return status ? fail(node, status, 2 * step - 1) : COMBINE_OK;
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

// Runs the whole combine of a one-node job, as a CUDA host function. The launching call has already returned, so a
// failure yields NaN and is left in `outcome` for the next call.
void td_node_combine(const NodeJob* job) {
  int status = td_node_reduce(job->node, job->rows, job->width);
  if (!status) status = td_node_publish(job->node, job->rows, job->width);
  if (!status) return;
  *job->outcome = status;
  for (long i = 0; i < (long)job->rows * job->width; i++) job->node->result[i] = not_a_number();
}
