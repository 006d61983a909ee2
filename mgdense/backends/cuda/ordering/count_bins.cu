// Counts each line's values by bin. A thread block takes one segment of LINES neighbouring lines.
//
// If they fit, it counts in shared memory, with SLOTS counters for each bin. A thread keeps to one
// slot, so a warp's additions conflict no more on constant data than on any other.
#include "bins.cuh"

struct Params {
  Space space;
  Formula formula;
  Table table;
  i64 bins, segments, segment;
  Count* counts;
};

extern "C" __global__ void __launch_bounds__(THREADS) count_bins(const Params p) {
  __shared__ unsigned counters[SLOTS ? COUNTERS : 1];
  for (int n = threadIdx.x; n < p.bins * SLOTS; n += THREADS) counters[n] = 0;
  __syncthreads();
  const i64 groups = gridDim.x / p.segments, leftmost = blockIdx.x % groups * LINES;
  const i64 line = leftmost + threadIdx.x % LINES;
  if (line < line_count(p.space)) {
    const BINNER bin_of(p.table, line, p.bins);
    const i64 start = blockIdx.x / groups * p.segment, stop = mg_minimum(start + p.segment, line_length(p.space));
    unsigned* const slot = counters + threadIdx.x % (SLOTS ? SLOTS : 1);
    const auto locate = [&](i64 at) { return along(p.space, line, at); };
    each_value(p.formula, start + threadIdx.x / LINES, THREADS / LINES, stop, locate, [&](Value value) {
      const auto bin = bin_of(value);
      if (bin < 0) return;
      if constexpr (SLOTS > 0) atomicAdd(slot + int(bin) * SLOTS, 1u);
      else {  // one addition for all of a warp's threads that agree, or skewed data would queue up
        const u64 cell = line * p.bins + bin;
        const unsigned agreeing = __match_any_sync(__activemask(), cell);
        if (__ffs(agreeing) - 1 == threadIdx.x % 32) atomicAdd(p.counts + cell, Count(__popc(agreeing)));
      }
    });
  }
  __syncthreads();
  if constexpr (SLOTS > 0)
    for (int n = threadIdx.x; n < p.bins * LINES; n += THREADS) {
      const int bin = n / LINES, own = n % LINES;
      Count total = 0;
      for (int step = 0; step < SLOTS; step += LINES)  // each bin starts in another bank
        total += counters[bin * SLOTS + (own + step + bin * LINES) % SLOTS];
      if (total) atomicAdd(p.counts + (leftmost + own) * p.bins + bin, total);
    }
}
