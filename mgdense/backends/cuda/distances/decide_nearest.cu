// Picks each query's nearest among the candidate rows. A thread takes a query, and its team the distances.
// If distances are not wanted, a query with one such row needs none.
#include "screening.cuh"

struct Params {
  Rows rows;
  Queries queries;
  Candidates candidates;
  const ushort4* first_tiles;
  i64 first_index;
  int* is_bad;
  double* distances;  // the best so far, or null
  i64* indices;
};

extern "C" __global__ void __launch_bounds__(THREADS) decide_nearest(const Params p) {
  const i64 own = i64(blockIdx.x) * THREADS + threadIdx.x, query = min(own, p.queries.count - 1);
  const int lane = threadIdx.x % 32, rows = p.rows.count, tiles = (rows + TILE - 1) / TILE;
  const ushort4 first = p.first_tiles[query];
  const auto live_bits = [&](int tile) {
    const uint4 bits = p.candidates.at(tile, query);
    return uint4{tile < first.x ? 0 : bits.x, tile < first.y ? 0 : bits.y, tile < first.z ? 0 : bits.z, tile < first.w ? 0 : bits.w};
  };
  int left = 0, tile = 0;
#pragma unroll 4
  for (int n = tiles - 1; n >= 0; --n) {
    const uint4 bits = live_bits(n);
    if (const int count = __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w)) left += count, tile = n;
  }
  if (own > query) left = 0;
  const bool is_sure = !p.distances && left == 1;
  u64 low = 0, high = 0;
  const auto next_row = [&] {
    if (!left) return -1;
    for (; !(low || high); ++tile) {
      const uint4 bits = live_bits(tile);
      low = u64(bits.y) << 32 | bits.x, high = u64(bits.w) << 32 | bits.z;
    }
    const int row = (tile - 1) * TILE + (low ? __ffsll(low) - 1 : 63 + __ffsll(high));
    if (low) low &= low - 1;
    else high &= high - 1;
    --left;
    return row < rows ? row : -1;
  };
  int row = next_row(), best = is_sure ? row : -1;
  double least = p.distances ? p.distances[query] : INF;
  if (is_sure) row = -1;
  while (const unsigned waiting = __ballot_sync(WARP, row >= 0)) {
    const int served = next_served(waiting);
    const double distance = exact_distance(p.queries, __shfl_sync(WARP, query, served), p.rows, __shfl_sync(WARP, row, served));
    if (lane != served || row < 0) continue;
    if (!(fabs(distance) < INF)) *p.is_bad = 1;
    if (distance < least || (!p.distances && best < 0)) least = distance, best = row;  // rows ascend, so the lower wins a tie
    row = next_row();
  }
  if (best < 0) return;
  p.indices[query] = p.first_index + best;
  if (p.distances) p.distances[query] = least;
}
