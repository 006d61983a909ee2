// Reduces along the slow axis. Threads lie over the data as `height` rows of `width` columns, so
// a warp reads consecutive addresses even where a row is shorter than the warp.
#include "fold.cuh"

struct Params {
  Space space;
  Program program;
  Destination to;
  i64 width, height;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce_outer(const Params p) {
  const int width = p.width, height = p.height;
  const int row = threadIdx.x / width, column = threadIdx.x % width;
  for (i64 left = i64(blockIdx.x) * width; left < p.space.inner; left += i64(gridDim.x) * width) {
    const i64 inner = left + column;
    const bool active = row < height && inner < p.space.inner;
    State state = fold(p.program, i64(blockIdx.y) * height + row, active ? p.space.outer : 0,
                       i64(gridDim.y) * height, [&](i64 outer) { return p.space.at(outer, inner); });
    if (height > 1) merge_rows(state, width, height);
    if (active && row == 0) p.to.put(blockIdx.y, inner, state);
  }
}
