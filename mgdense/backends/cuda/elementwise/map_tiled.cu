// Evaluates a formula with operands stored in the other order. Those are read along their own
// fast axis into shared memory, so that every access to global memory is coalesced.
#include "formula.cuh"

constexpr int TILE = 32;
constexpr int STRIDE = THREADS / TILE;
constexpr int ROUNDS = TILE / STRIDE;

struct Params {
  Space space;
  Formula formula;
  Output out;
};

extern "C" __global__ void __launch_bounds__(THREADS) map_tiled(const Params p) {
  __shared__ Formula::Crossed tile[TILE][TILE + 1];
  const unsigned across = (p.space.inner + TILE - 1) / TILE;
  const i64 top = i64(blockIdx.x / across) * TILE, left = i64(blockIdx.x % across) * TILE;
  const int lane = threadIdx.x % TILE, line = threadIdx.x / TILE;
  const auto inside = [&](int row, int col) {
    return top + row < p.space.outer && left + col < p.space.inner;
  };

  Formula::Crossed crossed[ROUNDS];
  Formula::Loaded loaded[ROUNDS];
#pragma unroll
  for (int r = 0; r < ROUNDS; ++r) {
    const int other = line + r * STRIDE;
    if (inside(lane, other)) crossed[r] = p.formula.load_crossed(p.space.at(top + lane, left + other));
    if (inside(other, lane)) loaded[r] = p.formula.load(p.space.at(top + other, left + lane));
  }
#pragma unroll
  for (int r = 0; r < ROUNDS; ++r)
    if (inside(lane, line + r * STRIDE)) tile[lane][line + r * STRIDE] = crossed[r];
  __syncthreads();
#pragma unroll
  for (int r = 0; r < ROUNDS; ++r) {
    const int row = line + r * STRIDE;
    if (!inside(row, lane)) continue;
    Formula::fill_crossed(tile[row][lane], loaded[r]);
    p.out.set(p.space.at(top + row, left + lane), Formula::compute(loaded[r]).out0);
  }
}
