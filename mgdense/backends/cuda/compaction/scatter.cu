// Evaluates the flagged elements and writes them, in order, from each span's offset on.
#include "spans.cuh"

struct Params {
  Space space;
  Formula formula;
  Spans spans;
  Formula::Result* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const Params p) {
  const int lane = threadIdx.x % 32;
  const unsigned own_bit = 1u << lane, earlier = own_bit - 1;
  const i64 stop = p.spans.stop(p.space.size());
  Formula::Result* out = p.out + p.spans.counts[p.spans.index()];
  for (i64 chunk = p.spans.start(); chunk < stop; chunk += CHUNK) {
    const unsigned own = p.spans.flags[chunk / 32 + lane];
    if (!__ballot_sync(WARP, own)) continue;
    int written = 0;
#pragma unroll 1
    for (int word = 0; word < 32; word += LOADS_IN_FLIGHT) {
      Formula::Loaded loaded[LOADS_IN_FLIGHT];
      unsigned bits[LOADS_IN_FLIGHT];
      const i64 first = chunk + word * 32 + lane;
#pragma unroll
      for (int u = 0; u < LOADS_IN_FLIGHT; ++u) {
        bits[u] = __shfl_sync(WARP, own, word + u);
        if (bits[u] & own_bit) loaded[u] = p.formula.load(p.space.locate(first + u * 32));
      }
#pragma unroll
      for (int u = 0; u < LOADS_IN_FLIGHT; ++u) {
        if (bits[u] & own_bit)
          out[written + __popc(bits[u] & earlier)] = Formula::compute(loaded[u]).out0;
        written += __popc(bits[u]);
      }
    }
    out += written;
  }
}
