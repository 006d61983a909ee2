// Turns counts into exclusive offsets in place, with the total after them. One thread block.
#include "operands.cuh"

struct Params {
  i64* counts;
  i64 length;
};

extern "C" __global__ void __launch_bounds__(THREADS) scan(const Params p) {
  __shared__ i64 totals[THREADS];
  const i64 share = (p.length + THREADS - 1) / THREADS;
  const i64 start = threadIdx.x * share, stop = mg_minimum(start + share, p.length);
  i64 total = 0;
#pragma unroll 8
  for (i64 i = start; i < stop; ++i) total += p.counts[i];
  totals[threadIdx.x] = total;
  __syncthreads();
  i64 offset = 0;
  for (int before = 0; before < threadIdx.x; ++before) offset += totals[before];
#pragma unroll 8
  for (i64 i = start; i < stop; ++i) {
    const i64 count = p.counts[i];
    p.counts[i] = offset;
    offset += count;
  }
  if (threadIdx.x == THREADS - 1) p.counts[p.length] = offset;
}
