// Writes rows less a centre in float64, and their squared norms. Each TEAM takes a row.
#include "formula.cuh"
#include "exact_distance.cuh"

struct Params {
  Rows rows;
  const double* centre;
  double *moved, *squares;
};

extern "C" __global__ void __launch_bounds__(THREADS) centre_rows(const Params p) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / TEAM, width = row < p.rows.count ? p.rows.width : 0;
  const RowElement* values = p.rows.data + row * width;
  double factor = 1, sum = 0;
  if constexpr (METRIC == COSINE) {
    for (i64 at = threadIdx.x % TEAM; at < width; at += TEAM) sum += double(values[at]) * double(values[at]);
    factor = 1 / sqrt(sum_of_lanes<TEAM>(sum)), sum = 0;  // a row of zeros becomes NaN
  }
#pragma unroll 4
  for (i64 at = threadIdx.x % TEAM; at < width; at += TEAM) {
    const double moved = p.moved[row * width + at] = double(values[at]) * factor - p.centre[at];
    sum += moved * moved;
  }
  sum = sum_of_lanes<TEAM>(sum);
  if (width && threadIdx.x % TEAM == 0) p.squares[row] = sum;
}
