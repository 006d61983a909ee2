// Screens a tile of rows against 16 * GROUPS queries, straight from the matrix, which is so read once.
#include "screening.cuh"

struct Params {
  Rows rows;
  const Frame* frame;
  Slab slab;
  i64 runs;
  const PackedTile* packed;  // the queries'
  const QueryTerms* terms;
  Candidates candidates;
};

extern "C" __global__ void __launch_bounds__(THREADS) screen_few(const Params p) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, query = blockIdx.y * 16 * GROUPS + lane / 4;
  const PackedTile* packed = p.packed + query / TILE * p.runs;
  float products[GROUPS][2][4] = {};
  Terms terms[2];
  // Both operands deal out the inner dimension alike, and so may do it in any order.
  const auto multiply = [&](int chunk, const unsigned (&pairs)[2][4]) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const uint4* at = &packed[chunk / 8].lines[query % TILE + 16 * group][chunk % 8 ^ lane / 4];
      const uint4 upper = at[0], lower = at[8 * RUN / CHUNK];
      const unsigned first[] = {upper.x, lower.x, upper.y, lower.y}, second[] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
      for (int h = 0; h < 2; ++h) mma(products[group][h], first, pairs[h]), mma(products[group][h], second, pairs[h] + 2);
    }
  };
  const int chunks = (int(p.rows.width) + 4 * CHUNK - 1) / (4 * CHUNK) * 4;
  screen_rows<ROWS>(p.rows, p.slab.first_row(blockIdx.x) + 16 * warp, *p.frame, chunks, terms, multiply);
  Terms columns[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int holder = (lane % 4 * 2 + n % 2) * 4;
    columns[n] = {__shfl_sync(WARP, terms[n / 2].offset, holder), __shfl_sync(WARP, terms[n / 2].radius, holder)};
  }
#pragma unroll
  for (int eighth = 0; eighth < 2 * GROUPS; ++eighth) {
    const QueryTerms own = p.terms[query + 8 * eighth];
    unsigned bits = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n)
      bits |= ~verdict(products[eighth / 2][n / 2][eighth % 2 * 2 + n % 2], columns[n], own.margin, own.threshold) >> 31 << (n / 2 * 8 + n % 2);
    bits = sum_of_lanes<4>(bits << lane % 4 * 2);
    if (lane % 4 == 0) reinterpret_cast<unsigned short*>(&p.candidates.at(blockIdx.x, query + 8 * eighth))[warp] = bits;
  }
}
