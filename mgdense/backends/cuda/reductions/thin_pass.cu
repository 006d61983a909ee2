// A pass by rows over a thin matrix, between X @ W before it and X.T @ E after it. X is read once.
#include "formula.cuh"
#if REDUCES
#include "states.cuh"
#else
struct State {};
#endif

struct Params {
  Space wide;
  left::Formula matrix;
#if FORWARD
  Space small;
  right::Formula weights;
#endif
  Space space;
  RowFormula formula;
#if REDUCES
  Destination to;
#endif
  double* partials;  // X.T @ E for each thread block
  i64 segment;       // the consecutive rows that one thread block takes
};

// A thread keeps one pack of X's columns, in every STEP-th row.
constexpr int STEP = THREADS / PACKS;
inline int own_pack() { return threadIdx.x % PACKS; }
inline int own_row() { return threadIdx.x < STEP * PACKS ? threadIdx.x / PACKS : ROWS; }

constexpr int LOADS = (ROWS + STEP - 1) / STEP, BATCH = LOADS < 8 ? LOADS : left::PACKS_IN_FLIGHT < 4 ? 4 : 8;
struct Batch { left::Formula::Loaded packs[BATCH][PACK]; };

// The thread's loads from number `first` on. Rows past the end repeat the last one.
__forceinline__ void load_batch(const Params& p, Batch& batch, i64 top, int first) {
  const auto each = [&](auto row_at) {
#pragma unroll
    for (int n = 0; n < BATCH; ++n) {
      At at[PACK];
#pragma unroll
      for (int v = 0; v < PACK; ++v)
        at[v] = p.wide.at(row_at(n), WIDTH % PACK ? min(own_pack() * PACK + v, WIDTH - 1) : own_pack() * PACK + v);
      p.matrix.load_pack(at, batch.packs[n]);
    }
  };
  const i64 row = top + threadIdx.x / PACKS + first * STEP;
  if (top + (first + BATCH + 1) * STEP <= p.wide.outer) each([&](int n) { return row + n * STEP; });
  else each([&](int n) { return mg_minimum(row + n * STEP, p.wide.outer - 1); });
}

__forceinline__ void put_batch(const Batch& batch, int first) {
  const auto& p = batch.packs;
#pragma unroll
  for (int n = 0; n < BATCH; ++n) {
    Pack<Element> pack;
#pragma unroll
    for (int v = 0; v < PACK; ++v)
      pack.item[v] = WIDTH % PACK && own_pack() * PACK + v >= WIDTH ? 0 : left::Formula::compute(left::Formula::deduplicated(p[n][v], p[n][0], p[0][v], p[0][0])).out0;
    if (const int row = own_row() + (first + n) * STEP; row < ROWS) shared_part().rows[row][own_pack()] = pack;
  }
}

__forceinline__ void prefetch_rows(const Params& p, i64 top) {
  constexpr int SPACING = 128 / sizeof(Element), IN_A_ROW = (WIDTH + SPACING - 1) / SPACING;
#pragma unroll
  for (int first = 0; first < ROWS * IN_A_ROW; first += THREADS)
    if (const unsigned n = first + threadIdx.x; n < ROWS * IN_A_ROW) p.matrix.prefetch(p.wide.at(top + n / IN_A_ROW, n % IN_A_ROW * SPACING));
}

__forceinline__ void multiply_forward(Shared& shared) {
  const int row = threadIdx.x % (ROWS / 2), slice = threadIdx.x / (ROWS / 2);
  Element sums[2][COLUMNS] = {};
#pragma unroll 1
  for (int pack = slice; pack < PACKS; pack += SLICES) {
    const Pack<Element> x[2] = {shared.rows[row][pack], shared.rows[row + ROWS / 2][pack]};
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const Pack<Element> w = shared.weights[pack][c];
#pragma unroll
      for (int n = 0; n < 2 * PACK; ++n) sums[n % 2][c] = fma(x[n % 2].item[n / 2], w.item[n / 2], sums[n % 2][c]);
    }
  }
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c)
    shared.products[slice][row][c] = sums[0][c], shared.products[slice][row + ROWS / 2][c] = sums[1][c];
}

__forceinline__ void multiply_back(const Shared& shared, int count, Element (&sums)[COLUMNS][PACK]) {
#pragma unroll 1
  for (int row = own_row(); row < count; row += STEP) {
    const Pack<Element> x = shared.rows[row][own_pack()];
#pragma unroll
    for (int first = 0; first < COLUMNS; first += PACK) {
      const Pack<Element> e = shared.factors[row][first / PACK];
#pragma unroll
      for (int n = 0; n < PACK * PACK; ++n)
        if (const int c = first + n / PACK; c < COLUMNS) sums[c][n % PACK] = fma(x.item[n % PACK], e.item[n / PACK], sums[c][n % PACK]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, COLUMNS * sizeof(Element) <= 48 ? 2 : 1) thin_pass(const __grid_constant__ Params p) {
  Shared& shared = shared_part();
  const int group = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const i64 start = blockIdx.x * p.segment, stop = mg_minimum(start + p.segment, p.space.outer);
#if FORWARD
  for (int n = threadIdx.x; n < PACKS * PACK * COLUMNS; n += THREADS) {
    const int k = n / COLUMNS, c = n % COLUMNS;
    shared.weights[k / PACK][c].item[k % PACK] = k < WIDTH ? right::Formula::compute(p.weights.load(p.small.at(k, c))).out0 : 0;
  }
#endif
  Element sums[COLUMNS][PACK] = {};
  State states[PER_LANE];
  RowFormula::Fixed fixed;
  Batch batch, second;
  p.formula.load_fixed(fixed, lane);
  load_batch(p, batch, start, 0);
  for (i64 top = start; top < stop; top += ROWS) {
    const int count = mg_minimum(stop - top, i64(ROWS));
    if (LOADS > BATCH) load_batch(p, second, top, BATCH);
    __syncthreads();
    put_batch(batch, 0);
    if (LOADS > BATCH) put_batch(second, BATCH);
#pragma unroll 1
    for (int first = 2 * BATCH; first < LOADS; first += BATCH) load_batch(p, batch, top, first), put_batch(batch, first);
    if (top + 2 * ROWS <= stop) prefetch_rows(p, top + ROWS);
    RowFormula::Line line;
    p.formula.load_line(line, top + min(group, count - 1), lane);
    __syncthreads();
    if (FORWARD) multiply_forward(shared), __syncthreads();
    p.formula.run(fixed, line, top + group, group < count, lane, states);
    load_batch(p, batch, top + ROWS < stop ? top + ROWS : top, 0);
    __syncthreads();
    multiply_back(shared, count, sums);
  }

  Element* passing = &shared.products[0][0][0];
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) {
#pragma unroll
    for (int v = 0; v < PACK; ++v) passing[PACK * threadIdx.x + v] = sums[c][v];
    __syncthreads();
#pragma unroll 1
    for (int k = threadIdx.x; k < WIDTH; k += THREADS) {
      double total = 0;
      for (int share = 0; share < STEP; ++share) total += passing[share * PACKS * PACK + k];
      p.partials[(i64(blockIdx.x) * WIDTH + k) * COLUMNS + c] = total;
    }
    __syncthreads();
  }
#if REDUCES
#pragma unroll
  for (int k = 0; k < PER_LANE; ++k) {
    states[k].seal();
    merge_rows(states[k], LANES, ROWS);
    if (group == 0 && has_column(lane, k)) p.to.put(blockIdx.x, column_of(lane, k), states[k]);
  }
#endif
}
