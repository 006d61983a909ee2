// A narrow matrix times a vector. The rows pass through shared memory, and a thread takes each.
#include "formula.cuh"

struct Params {
  Left matrix;
  Space space;
  right::Formula vector;
  Element* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) narrow_gemv(const Params p) {
  __shared__ Element rows[ROWS][LEFT_WIDTH | 1], weights[LEFT_WIDTH];
  const i64 top = i64(blockIdx.x) * ROWS;
  Left::Share share;
  p.matrix.load(share, top);
  if (threadIdx.x < LEFT_WIDTH)
    weights[threadIdx.x] = right::Formula::compute(p.vector.load(p.space.at(threadIdx.x, 0))).out0;
  Left::put(share, rows);
  __syncthreads();
  for (int row = threadIdx.x; row < p.matrix.rows_from(top); row += THREADS) {
    Element sum = 0;
#pragma unroll 32
    for (int k = 0; k < LEFT_WIDTH; ++k) sum = fma(rows[row][k], weights[k], sum);
    p.out[top + row] = sum;
  }
}
