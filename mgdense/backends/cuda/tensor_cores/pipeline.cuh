// A ring of stages in shared memory, which some warps fill while others empty it.
#pragma once
#include "operands.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER 1
#else
#define HOPPER 0
#endif

// Among the THREADS that have one role.
inline unsigned thread() { return threadIdx.x % THREADS; }

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Tells the compiler that a warp's threads all have this value.
inline unsigned uniform(unsigned value) { return __shfl_sync(WARP, value, 0); }

// Completes a phase when THREADS threads have arrived.
struct Barrier {
  u64 word;

  void start() { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(THREADS)); }

  void arrive() { asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory"); }

  void wait(int parity) {
    for (unsigned done = 0; !done;)
      asm volatile("{ .reg .pred p;\n"
#if HOPPER
                   "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;\n"
#else
                   "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;\n"
#endif
                   "selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

template <int STAGES> struct Turn {
  int stage = 0, parity = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// All THREADS threads call it, and then `await_copies` before they arrive at `filled`.
template <int BYTES> void copy_to_stage(void* target, const void* source, Barrier& filled) {
#if HOPPER
  if (thread() == 0)
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(target)), "l"(source), "r"(BYTES), "r"(shared_address(&filled)) : "memory");
#else
#pragma unroll
  for (int first = 0; first < BYTES; first += 16 * THREADS)
    if (const int at = first + thread() * 16; at < BYTES)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(shared_address(target) + at), "l"(static_cast<const char*>(source) + at) : "memory");
#endif
}

inline void await_copies() {
#if !HOPPER  // on which the barrier itself waits for the bytes
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Orders this thread's accesses before those of wgmma and the copy engine.
inline void publish_shared() {
#if HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Waits for the first THREADS threads of the block, and says whether any of them passed true.
inline bool any_of_first_threads(bool flag) {
  unsigned any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(unsigned(flag)), "n"(THREADS) : "memory");
  return __any_sync(WARP, any);  // which the compiler knows to be uniform
}
