// Evaluates the predicate, once for each element, into bits, and counts each span's.
#include "spans.cuh"

struct Params {
  Space space;
  Formula formula;
  Spans spans;
};

extern "C" __global__ void __launch_bounds__(THREADS) flag(const Params p) {
  const int lane = threadIdx.x % 32;
  const i64 stop = p.spans.stop(p.space.size());
  i64 count = 0;
  for (i64 chunk = p.spans.start(); chunk < stop; chunk += CHUNK) {
    const int length = mg_minimum(stop - chunk, i64(CHUNK));
    unsigned own = 0;
#pragma unroll 1
    for (int word = 0; word < 32; word += LOADS_IN_FLIGHT) {
      Formula::Loaded loaded[LOADS_IN_FLIGHT];
      const int first = word * 32 + lane;
#pragma unroll
      for (int u = 0; u < LOADS_IN_FLIGHT; ++u)
        if (first + u * 32 < length) loaded[u] = p.formula.load(p.space.locate(chunk + first + u * 32));
#pragma unroll
      for (int u = 0; u < LOADS_IN_FLIGHT; ++u) {
        const bool keep = first + u * 32 < length && Formula::compute(loaded[u]).out0;
        const unsigned bits = __ballot_sync(WARP, keep);
        if (lane == word + u) own = bits;
      }
    }
    p.spans.flags[chunk / 32 + lane] = own;
    count += __popc(own);
  }
  for (int distance = 16; distance; distance /= 2) count += __shfl_down_sync(WARP, count, distance);
  if (lane == 0) p.spans.counts[p.spans.index()] = count;
}
