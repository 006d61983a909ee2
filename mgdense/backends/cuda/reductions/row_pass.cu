// One pass in which LANES threads hold a whole row in registers. They can then reduce the row,
// and use that result in sums over the rows, with the row read only once.
#include "states.cuh"

struct Params {
  Space space;
  RowFormula formula;
  Destination to;
  i64 segment;  // the consecutive rows that one thread block takes
};

extern "C" __global__ void __launch_bounds__(THREADS) row_pass(const Params p) {
  constexpr int ROWS = THREADS / LANES;
  const int group = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const i64 start = blockIdx.x * p.segment, stop = mg_minimum(start + p.segment, p.space.outer);
  State states[PER_LANE];
  RowFormula::Fixed fixed;
  RowFormula::Line line, next;
  // Past the end, threads load the last row again: shuffles need the whole warp.
  p.formula.load_fixed(fixed, lane);
  if (PREFETCH) p.formula.load_line(next, mg_minimum(start + group, stop - 1), lane);
  for (i64 top = start; top < stop; top += ROWS) {
    const i64 row = top + group;
    if (PREFETCH) line = next;
    p.formula.load_line(PREFETCH ? next : line, mg_minimum(row + PREFETCH * ROWS, stop - 1), lane);
    if (LANES > 32 || SPAN > 1) p.formula.prefetch(mg_minimum(row + 2 * ROWS, stop - 1), lane);
    p.formula.run(fixed, line, row, row < stop, lane, states);
  }
#pragma unroll
  for (int k = 0; k < PER_LANE; ++k) {
    states[k].seal();
    merge_rows(states[k], LANES, ROWS);
    if (group == 0 && has_column(lane, k)) p.to.put(blockIdx.x, column_of(lane, k), states[k]);
  }
}
