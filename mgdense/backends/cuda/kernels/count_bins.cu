// Counts each fiber's values by bin. A thread block takes one segment of FIBERS neighbouring fibers.
//
// If they fit, it counts in shared memory, with SLOTS counters for each bin. A thread keeps to one
// slot, so a warp's additions conflict no more on constant data than on any other.
#include "bins.cuh"

struct Params {
  Space space;
  Program program;
  Table table;
  i64 bins, segments, segment;
  u64* counts;
};

extern "C" __global__ void __launch_bounds__(THREADS) count_bins(const Params p) {
  constexpr int STEP = THREADS / FIBERS;
  __shared__ unsigned counters[SLOTS ? COUNTERS : 1];
  for (int n = threadIdx.x; n < p.bins * SLOTS; n += THREADS) counters[n] = 0;
  __syncthreads();
  const i64 groups = gridDim.x / p.segments, leftmost = blockIdx.x % groups * FIBERS;
  const i64 fiber = leftmost + threadIdx.x % FIBERS;
  if (fiber < fiber_count(p.space)) {
    const BINNER bin_of(p.table, fiber);
    const i64 start = blockIdx.x / groups * p.segment, stop = mg_minimum(start + p.segment, fiber_length(p.space));
    for (i64 first = start + threadIdx.x / FIBERS; first < stop; first += STEP * LOADS_IN_FLIGHT) {
      Program::Loaded x[LOADS_IN_FLIGHT];
      load_batch(x, p.program, first, STEP, stop, [&](i64 at) { return along(p.space, fiber, at); });
#pragma unroll
      for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
        const i64 bin = bin_of(Program::compute(x[n]).out0);
        if (first + n * STEP >= stop || u64(bin) >= u64(p.bins)) continue;
        if constexpr (SLOTS > 0) atomicAdd(&counters[int(bin) * SLOTS + threadIdx.x % SLOTS], 1u);
        else {  // one addition for all of a warp's threads that agree, or skewed data would queue up
          const u64 cell = fiber * p.bins + bin;
          const unsigned agreeing = __match_any_sync(__activemask(), cell);
          if (__ffs(agreeing) - 1 == threadIdx.x % 32) atomicAdd(p.counts + cell, u64(__popc(agreeing)));
        }
      }
    }
  }
  __syncthreads();
  if constexpr (SLOTS > 0)
    for (int n = threadIdx.x; n < p.bins * FIBERS; n += THREADS) {
      const int bin = n / FIBERS, own = n % FIBERS;
      u64 total = 0;
      for (int slot = own; slot < SLOTS; slot += FIBERS) total += counters[bin * SLOTS + slot];
      if (total) atomicAdd(p.counts + (leftmost + own) * p.bins + bin, total);
    }
}
