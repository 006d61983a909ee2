// A.T @ B for two narrow matrices. Each thread keeps one small tile of the result in registers, for
// its share of the block's rows, and the shares are added up in float64.
#include "formula.cuh"

constexpr int DOWN = (LEFT_WIDTH + SIDE - 1) / SIDE, ACROSS = (RIGHT_WIDTH + SIDE - 1) / SIDE;
constexpr int TILES = SYMMETRIC ? DOWN * (DOWN + 1) / 2 : DOWN * ACROSS, SHARES = THREADS / TILES;
constexpr bool TRIANGLE = SYMMETRIC && TILES == 1;

struct Params {
  Left left;
  Right right;
  double* partials;  // a result for each thread block
  i64 segment;       // the consecutive rows that one thread block takes
};

struct alignas(16) Values { Element item[SIDE]; };

inline int2 tile_at(int number) {
  if (TILES == 1) return {0, 0};
  if (!SYMMETRIC) return {number / ACROSS, number % ACROSS};
  int column = 0;
  while (number > column) number -= ++column;
  return {number, column};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) narrow_gram(const Params p) {
  // An odd number of 16 bytes to a row spreads the rows over the banks.
  constexpr int UNIT = 16 / sizeof(Element), LEFT_PITCH = (DOWN * SIDE / UNIT | 1) * UNIT, RIGHT_PITCH = (ACROSS * SIDE / UNIT | 1) * UNIT;
  __shared__ alignas(16) union {
    struct { Element left[ROWS][LEFT_PITCH], right[SYMMETRIC ? 1 : ROWS][RIGHT_PITCH]; };
    Element sums[SIDE][THREADS];
  } shared;
  const i64 start = blockIdx.x * p.segment, stop = mg_minimum(start + p.segment, p.left.height());
  const int2 tile = tile_at(threadIdx.x / SHARES);
  Element sums[SIDE][SIDE] = {};
  Left::Share left;
  Right::Share right;
  const auto load = [&](i64 top) {
    p.left.load(left, top);
    if constexpr (!SYMMETRIC) p.right.load(right, top);
  };
  load(start);
  for (i64 top = start; top < stop; top += ROWS) {
    Left::put(left, shared.left);
    if constexpr (!SYMMETRIC) Right::put(right, reinterpret_cast<Element(&)[ROWS][RIGHT_PITCH]>(shared.right));
    __syncthreads();
    if (top + ROWS < stop) load(top + ROWS);
    const int rows = threadIdx.x < SHARES * TILES ? p.left.rows_from(top) : 0;
#pragma unroll 1
    for (int row = threadIdx.x % SHARES; row < rows; row += SHARES) {
      const auto a = reinterpret_cast<const Values&>(shared.left[row][tile.x * SIDE]);
      const auto b = reinterpret_cast<const Values&>((SYMMETRIC ? shared.left[row] : shared.right[row])[tile.y * SIDE]);
#pragma unroll
      for (int n = 0; n < SIDE * SIDE; ++n)
        if (const int i = n / SIDE, j = n % SIDE; !TRIANGLE || (i <= j && j < LEFT_WIDTH)) sums[i][j] = fma(a.item[i], b.item[j], sums[i][j]);
    }
    __syncthreads();
  }

  double* out = p.partials + i64(blockIdx.x) * (LEFT_WIDTH * RIGHT_WIDTH);
#pragma unroll
  for (int i = 0; i < SIDE; ++i) {
#pragma unroll
    for (int j = 0; j < SIDE; ++j) shared.sums[j][threadIdx.x] = sums[i][j];
    __syncthreads();
    constexpr int LANES = TILES * SIDE <= 8 ? 32 : TILES * SIDE <= 32 ? 8 : 2;  // to an entry
    for (int first = 0; first < TILES * SIDE; first += THREADS / LANES) {
      const int entry = first + threadIdx.x / LANES, number = entry / SIDE, j = entry % SIDE;
      double total = 0;
      for (int share = threadIdx.x % LANES; number < TILES && share < SHARES; share += LANES)
        total += shared.sums[j][number * SHARES + share];
      for (int by = 1; by < LANES; by *= 2) total += __shfl_xor_sync(WARP, total, by);
      const int2 at = tile_at(number);
      const int row = at.x * SIDE + i, column = at.y * SIDE + j;
      if (threadIdx.x % LANES || number >= TILES || row >= LEFT_WIDTH || column >= RIGHT_WIDTH) continue;
      if (SYMMETRIC && row > column) continue;
      out[row * RIGHT_WIDTH + column] = total;
      if (SYMMETRIC) out[column * RIGHT_WIDTH + row] = total;
    }
    __syncthreads();
  }
}
