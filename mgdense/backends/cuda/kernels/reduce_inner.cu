// Reduces along the fast axis, with LANES threads to a row: a power of two up to a warp, or the
// whole thread block. Several thread blocks share a row that is very long.
#include "fold.cuh"

struct Params {
  Space space;
  Program program;
  Destination to;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce_inner(const Params p) {
  constexpr int ROWS = THREADS / LANES;
  const int row = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const i64 segment = ((p.space.inner + gridDim.y - 1) / gridDim.y + LANES - 1) / LANES * LANES;
  const i64 start = blockIdx.y * segment, stop = mg_minimum(start + segment, p.space.inner);
  for (i64 top = i64(blockIdx.x) * ROWS; top < p.space.outer; top += i64(gridDim.x) * ROWS) {
    const i64 outer = top + row;
    const bool active = outer < p.space.outer;
    State state = fold(p.program, start + lane, active ? stop : 0, LANES,
                       [&](i64 inner) { return p.space.at(outer, inner); });
    if constexpr (LANES == THREADS) merge_block(state);
    else merge_lanes(state, LANES);
    if (active && lane == 0) p.to.put(blockIdx.y, outer, state);
  }
}
