// Turns a tile of rows, or of queries, into its packed float16 tiles and its terms.
#include "screening.cuh"

struct Params {
  Rows rows;
  Queries queries;
  const Frame* frame;
  Slab slab;
  i64 runs;
  PackedTile* packed;
  void* terms;
  const double* bounds;  // for each query, the distance that rows must be within
  i64 bounds_stride;
};

extern "C" __global__ void __launch_bounds__(THREADS) pack_tiles(const Params p) {
  const int top = threadIdx.x / 32 * 16, own = top + threadIdx.x % 32 / 4;
  const i64 first = p.slab.first_row(blockIdx.x);
  PackedTile* packed = p.packed + blockIdx.x * p.runs;
  const auto store = [&](int chunk, const unsigned (&pairs)[2][4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int line = SIDE == ROWS ? line_of_row(own + 8 * h) : own + 8 * h;
      packed[chunk / 8].lines[line][chunk % 8 ^ line % 8] = {pairs[h][0], pairs[h][1], pairs[h][2], pairs[h][3]};
    }
  };
  const Frame& frame = *p.frame;
  Terms terms[2];
  if constexpr (SIDE == ROWS) screen_rows<ROWS>(p.rows, first + top, frame, p.runs * 8, terms, store);
  else screen_rows<QUERIES>(p.queries, first + top, frame, p.runs * 8, terms, store);
  if (threadIdx.x % 4 >= 2) return;
  const int row = own + threadIdx.x % 2 * 8;
  const Terms found = threadIdx.x % 2 ? terms[1] : terms[0];
  if constexpr (SIDE == ROWS) static_cast<TileTerms*>(p.terms)[blockIdx.x].put(row, found);
  else {
    const i64 width = p.queries.width;
    const float error = float32_error(width), by_centre = METRIC == EUCLIDEAN ? 0 : 2 * error * frame.lengths[QUERIES];
    QueryTerms query = {(2 * EPSILON + tensor_error(width) + 8 * error) * found.radius + by_centre, -float(INF), found};
    if (first + row < p.queries.count)
      query.threshold = p.bounds ? query.threshold_for(p.bounds[(first + row) * p.bounds_stride], frame, width) : query.slack(frame, width);
    static_cast<QueryTerms*>(p.terms)[first + row] = query;
  }
}
