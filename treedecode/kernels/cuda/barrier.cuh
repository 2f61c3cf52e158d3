// Hopper's barrier in shared memory, which counts the bytes of a copy as well as arrivals.
#pragma once
#include "device.cuh"

struct Barrier {
  unsigned long long word;

  DEVICE unsigned address() const { return shared_address(&word); }
  DEVICE void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }
  DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Waits for the phase of this parity to complete. Each try blocks for a while, so it traps only after seconds.
  DEVICE void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred done; .reg .u32 tries; mov.u32 tries, 0;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @done bra finished;\n"
        "add.u32 tries, tries, 1; setp.eq.u32 done, tries, 0x4000000; @!done bra again; trap;\n"
        "finished: }" ::"r"(address()), "r"(parity) : "memory");
  }
};

// Is true for one lane of a converged warp. Unlike a test of the lane's index, it lets the compiler see that.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Orders ordinary accesses to shared memory against those of the copy engine (TMA) and of wgmma.
DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
