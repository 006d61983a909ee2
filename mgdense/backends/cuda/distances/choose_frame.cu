// Chooses each side's centre and scale from a sample, by medians, which an outlier does not move.
// Any choice gives the right answer, and a good one leaves few candidates.
#include "screening.cuh"

constexpr int SAMPLE = 81;

struct Params {
  Rows rows;
  Queries queries;
  i64 padded_width;
  Frame* frame;
};

// The median of three such medians.
template <int COUNT, class Get> __forceinline__ Wide remedian(int first, Get get) {
  if constexpr (COUNT == 1) return get(first);
  else {
    constexpr int THIRD = COUNT / 3;
    const Wide a = remedian<THIRD>(first, get), b = remedian<THIRD>(first + THIRD, get), c = remedian<THIRD>(first + 2 * THIRD, get);
    return fmax(fmin(a, b), fmin(fmax(a, b), c));
  }
}

// A typical row's largest deviation from `centre`, which is `given`, or else is found here.
template <class Matrix> double spread_of(const Matrix& matrix, Wide* centre, const Wide* given, int padded_width) {
  __shared__ Wide factors[SAMPLE], deviations[SAMPLE];
  __shared__ const typename Matrix::Element* rows[SAMPLE];
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32, width = matrix.width;
  for (int n = threadIdx.x / 32; n < SAMPLE; n += warps) {
    const auto* row = matrix.data + (2 * n + 1) * matrix.count / (2 * SAMPLE) * width;
    double sum = 0;
    if constexpr (METRIC == COSINE)
      for (int at = lane; at < width; at += 32) sum += double(row[at]) * double(row[at]);
    sum = sum_of_lanes<32>(sum);
    if (!lane) rows[n] = row, factors[n] = sum ? 1 / sqrt(sum) : 1;
  }
  __syncthreads();
  for (int at = threadIdx.x; at < padded_width; at += blockDim.x) {
    const Wide middle = given ? given[at] : at < width ? remedian<SAMPLE>(0, [&](int n) { return Wide(rows[n][at]) * factors[n]; }) : 0;
    centre[at] = fabs(middle) < INF ? middle : 0;
  }
  __syncthreads();
  for (int n = threadIdx.x / 32; n < SAMPLE; n += warps) {
    Wide most = 0;
#pragma unroll 4
    for (int at = lane; at < width; at += 32) most = fmax(most, fabs(Wide(rows[n][at]) * factors[n] - centre[at]));
    for (int by = 16; by; by /= 2) most = fmax(most, __shfl_xor_sync(WARP, most, by));
    if (!lane) deviations[n] = most;
  }
  __syncthreads();
  Wide spread = remedian<SAMPLE>(0, [&](int n) { return deviations[n]; });
  if (!spread)
    for (int n = 0; n < SAMPLE; ++n) spread = fmax(spread, deviations[n]);
  __syncthreads();
  return spread;
}

extern "C" __global__ void __launch_bounds__(2 * THREADS) choose_frame(const Params p) {
  Wide* const centres[] = {reinterpret_cast<Wide*>(p.frame + 1), reinterpret_cast<Wide*>(p.frame + 1) + p.padded_width};
  double spreads[2], scales[2], sums[3] = {};
  spreads[ROWS] = spread_of(p.rows, centres[ROWS], nullptr, p.padded_width);
  spreads[QUERIES] = spread_of(p.queries, centres[QUERIES], METRIC == EUCLIDEAN ? centres[ROWS] : nullptr, p.padded_width);
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const double spread = METRIC == EUCLIDEAN ? fmax(spreads[ROWS], spreads[QUERIES]) : spreads[side];
    scales[side] = spread ? ldexp(1.0, -max(-120, min(ilogb(spread), 120))) : 1;
  }
#pragma unroll 4
  for (int at = threadIdx.x; at < p.padded_width; at += 32) {
    const double a = centres[ROWS][at] *= Wide(scales[ROWS]), b = centres[QUERIES][at] *= Wide(scales[QUERIES]);
    sums[0] += a * a, sums[1] += b * b, sums[2] += a * b;
  }
  const Frame frame = {{scales[ROWS], scales[QUERIES]}, {sqrt(sum_of_lanes<32>(sums[0])), sqrt(sum_of_lanes<32>(sums[1]))}, sum_of_lanes<32>(sums[2]), double(p.padded_width)};
  if (!threadIdx.x) *p.frame = frame;
}
