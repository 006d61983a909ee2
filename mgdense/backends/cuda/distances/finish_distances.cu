// Turns a product of centred rows into distances. Pairs for which it cancels are computed again.
#include "formula.cuh"
#include "exact_distance.cuh"

struct Params {
  Space space;  // queries by rows
  Rows rows;
  Queries queries;
  const double *products, *row_squares, *query_squares;
  RowElement* out;
  i64 out_stride;
  double share, floor;
};

extern "C" __global__ void __launch_bounds__(THREADS) finish_distances(const Params p) {
  const i64 first = i64(blockIdx.x) * THREADS * ENTRIES + threadIdx.x, last = p.space.size() - 1;
  double products[ENTRIES];
  unsigned cancelled = 0;
#pragma unroll
  for (int n = 0; n < ENTRIES; ++n) products[n] = p.products[min(first + n * THREADS, last)];
#pragma unroll
  for (int n = 0; n < ENTRIES; ++n) {
    if (first + n * THREADS > last) break;
    const At at = p.space.locate(first + n * THREADS);
    const double both = __ldg(p.query_squares + at.outer) + __ldg(p.row_squares + at.inner), square = fma(-2.0, products[n], both);
    if (square > fma(p.share, both, p.floor) && square < INF) p.out[at.outer * p.out_stride + at.inner] = mg_convert<RowElement>(METRIC == COSINE ? fmin(square / 2, 2.0) : sqrt(square));
    else cancelled |= 1u << n;
  }
  while (const unsigned waiting = __ballot_sync(WARP, cancelled)) {
    const At at = cancelled ? p.space.locate(first + (__ffs(cancelled) - 1) * THREADS) : At{0, 0, -1};
    const int served = next_served(waiting);
    const double distance = exact_distance(p.queries, __shfl_sync(WARP, at.outer, served), p.rows, __shfl_sync(WARP, at.inner, served));
    if (threadIdx.x % 32 != served || !cancelled) continue;
    p.out[at.outer * p.out_stride + at.inner] = mg_convert<RowElement>(distance);
    cancelled &= cancelled - 1;
  }
}
