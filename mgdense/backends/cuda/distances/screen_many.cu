// Screens packed rows against packed queries. The block's second THREADS threads fill stages,
// and its first multiply them and keep one bit of each pair.
//
// With NEAREST, a query's threshold is the least upper bound so far. An item then takes all the tiles,
// and each thread notes the first tile whose bits still count.
#include "screening.cuh"

constexpr int PARTS = HOPPER ? 2 : 1, STAGES = HOPPER ? 4 : 3;  // tiles of queries in an item

struct Item { int queries, first_tile, stop_tile; };

struct Params {
  const PackedTile *rows, *queries;
  const TileTerms* row_terms;
  const QueryTerms* query_terms;
  Candidates candidates;
  unsigned short* first_tiles;
  i64 width;
  int runs, tiles, span, spans;

  int height() const { return candidates.queries / (PARTS * TILE); }
  int count() const { return height() * spans; }

  // Bands of queries keep what runs at one time nearly square, and so in the L2 cache.
  Item item(unsigned number) const {
    constexpr unsigned BAND = 8;
    const unsigned top = number / (BAND * spans) * BAND, within = number - top * spans, tall = min(BAND, height() - top);
    const int first = within / tall * span;
    return {int(top + within % tall), first, min(first + span, tiles)};
  }
};

struct Shared {
  struct { PackedTile queries[PARTS], rows; } stages[STAGES];
  Barrier filled[STAGES], emptied[STAGES];
};

__forceinline__ void fill_stages(const Params& p, Shared& shared) {
  Turn<STAGES> turn;
  for (int number = blockIdx.x; number < p.count(); number += gridDim.x) {
    const Item item = p.item(number);
    for (int tile = item.first_tile; tile < item.stop_tile; ++tile)
#pragma unroll 1
      for (int run = 0; run < p.runs; ++run, turn.advance()) {
        auto& stage = shared.stages[turn.stage];
        Barrier& filled = shared.filled[turn.stage];
        shared.emptied[turn.stage].wait(turn.parity ^ 1);
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          copy_to_stage<sizeof(PackedTile)>(&stage.queries[part], p.queries + ((item.queries * PARTS + part) * p.runs + run), filled);
        copy_to_stage<sizeof(PackedTile)>(&stage.rows, p.rows + (tile * p.runs + run), filled);
        await_copies(), filled.arrive();
      }
  }
}

// A thread has two queries in each part, and 32 rows.
typedef float Products[PARTS][64];
inline float& product_of(Products& d, int query, int row) { return d[query / 2][row / 2 * 4 + query % 2 * 2 + row % 2]; }

#if HOPPER
inline int query_in_item(int n) { return thread() / 128 * TILE + n / 2 * 64 + thread() / 32 % 4 * 16 + n % 2 * 8 + thread() % 32 / 4; }

__forceinline__ void multiply(Products& d, int runs, Shared& shared, Turn<STAGES>& turn) {
  const int half = uniform(thread() / 128);
  int last = 0;
  __builtin_assume(runs > 0);  // or the compiler waits for each wgmma before the next
#pragma unroll 1
  for (int run = 0; run < runs; ++run, last = turn.stage, turn.advance()) {
    const auto& stage = shared.stages[turn.stage];
    const unsigned left = descriptor(&stage.queries[half]), right = descriptor(&stage.rows);
    shared.filled[turn.stage].wait(turn.parity);
    open_steps(d[0]), open_steps(d[1]);
#pragma unroll
    for (int n = 0; n < 8; ++n) wgmma(d[n % 2], left + n % 2 * (sizeof(PackedTile) / 32) + n / 2 * 2, right + n / 2 * 2, run + n / 2);
    commit_steps();
    await_earlier_steps();
    if (run) shared.emptied[last].arrive();
  }
  await_steps(d[0]), await_steps(d[1]);
  shared.emptied[last].arrive();
}
#else
inline int query_in_item(int n) { return thread() / 32 * 16 + n * 8 + thread() % 32 / 4; }

__forceinline__ void multiply(Products& d, int runs, Shared& shared, Turn<STAGES>& turn) {
  const int lane = thread() % 32;
#pragma unroll
  for (int n = 0; n < 64; ++n) d[0][n] = 0;
#pragma unroll 1
  for (int run = 0; run < runs; ++run, turn.advance()) {
    const auto& stage = shared.stages[turn.stage];
    shared.filled[turn.stage].wait(turn.parity);
#pragma unroll
    for (int step = 0; step < RUN / 16; ++step) {
      unsigned left[4], right[4];
      load_fragments(left, stage.queries[0].lines, thread() / 32 * 16 + lane % 16, 2 * step + lane / 16);
#pragma unroll
      for (int n = 0; n < 16; n += 2) {
        load_fragments(right, stage.rows.lines, 8 * n + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
        mma(d[0] + 4 * n, left, right), mma(d[0] + 4 * n + 4, left, right + 2);
      }
    }
    shared.emptied[turn.stage].arrive();
  }
}
#endif

// What a thread knows of one query. Scores are negated, as the products have them.
struct Query {
  float margin, threshold;
  float certain = -INF, possible = -INF;  // lower and upper bounds on its best score so far
  int first_tile = 0;
};

__forceinline__ void screen_stages(const Params& p, Shared& shared) {
  constexpr int OWN = 2 * PARTS;
  const int quarter = thread() % 4;
  const float error = 6 * float32_error(p.width);
  Turn<STAGES> turn;
  for (int number = blockIdx.x; number < p.count(); number += gridDim.x) {
    const Item item = p.item(number);
    const int top = item.queries * PARTS * TILE;
    Query queries[OWN];
#pragma unroll
    for (int n = 0; n < OWN; ++n) {
      const float2 limits = reinterpret_cast<const float2&>(p.query_terms[top + query_in_item(n)]);
      queries[n].margin = limits.x, queries[n].threshold = limits.y;
    }
    for (int tile = item.first_tile; tile < item.stop_tile; ++tile) {
      Pack<float> offsets[8], radii[8];
      const auto load_terms = [&] {
#pragma unroll
        for (int n = 0; n < 8; ++n) offsets[n] = p.row_terms[tile].offsets[n][quarter], radii[n] = p.row_terms[tile].radii[n][quarter];
      };
      Products d;
      if (HOPPER) load_terms();  // which has the registers to hide the wait
      multiply(d, p.runs, shared, turn);
      if (!HOPPER) load_terms();
      float possible[OWN], thresholds[OWN];
#pragma unroll
      for (int n = 0; n < OWN; ++n) possible[n] = -INF, thresholds[n] = queries[n].threshold;
#pragma unroll
      for (int row = 0; row < 32; ++row)
#pragma unroll
        for (int n = 0; n < OWN; ++n) {
          float& value = product_of(d, n, row);
          const float score = value - offsets[row / 4].item[row % 4], radius = radii[row / 4].item[row % 4];
          value = fmaf(queries[n].margin, radius, score);
          if (NEAREST) possible[n] = fmaxf(possible[n], value), queries[n].certain = fmaxf(queries[n].certain, fmaf(-queries[n].margin, radius, score));
        }
      if constexpr (NEAREST)
#pragma unroll
        for (int n = 0; n < OWN; ++n) {
          Query& query = queries[n];
          for (int by = 1; by < 4; by *= 2) query.certain = fmaxf(query.certain, __shfl_xor_sync(WARP, query.certain, by));
          thresholds[n] += error * fabsf(query.certain) - query.certain;
          if (query.possible + thresholds[n] < 0) query.first_tile = tile;
          query.possible = fmaxf(query.possible, possible[n]);
        }
      unsigned signs[OWN] = {};
#pragma unroll
      for (int row = 31; row >= 0; --row)
#pragma unroll
        for (int n = 0; n < OWN; ++n) signs[n] = __funnelshift_l(__float_as_uint(product_of(d, n, row) + thresholds[n]), signs[n], 1);
#pragma unroll
      for (int n = 0; n < OWN; ++n) reinterpret_cast<unsigned*>(&p.candidates.at(tile, top + query_in_item(n)))[quarter] = ~signs[n];
    }
    if constexpr (NEAREST)
#pragma unroll
      for (int n = 0; n < OWN; ++n) p.first_tiles[i64(top + query_in_item(n)) * 4 + quarter] = queries[n].first_tile;
  }
}

extern "C" __global__ void __launch_bounds__(2 * THREADS, 1) screen_many(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  if (threadIdx.x < STAGES) shared.filled[thread()].start(), shared.emptied[thread()].start();
  publish_shared();
  __syncthreads();
  if (uniform(threadIdx.x / THREADS) == 0) {
#if HOPPER
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
#endif
    screen_stages(p, shared);
  } else {
#if HOPPER
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
#endif
    fill_stages(p, shared);
  }
}
