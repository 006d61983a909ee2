// Combines the values of each run, which may be those of listed positions.
#include "runs.cuh"

struct Params {
  Space space;
  Program program;
  Runs runs;
  Uniform<Total> identity;
  const i64* picks;
  const Total* centres;
  Total* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) fold_runs(const Params p) {
  Run run;
  if (!p.runs.find(p.space, run)) return;
  const Total centre = CENTRED ? p.centres[run.item] : Total(0);
  Total total = p.identity.value;
  for (i64 first = run.start + Lanes::lane(); first < run.stop; first += LANES * LOADS_IN_FLIGHT) {
    Program::Loaded x[LOADS_IN_FLIGHT];
    load_batch(x, p.program, first, LANES, run.stop, [&](i64 at) { return along(p.space, run.fiber, PICKED ? p.picks[at] : at); });
#pragma unroll
    for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
      const Total value = Program::compute(x[n]).out0;
      if (first + n * LANES < run.stop) total = COMBINE(total, CENTRED ? (value - centre) * (value - centre) : value);
    }
  }
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    total = COMBINE(total, __shfl_down_sync(Lanes::mask(), total, distance, LANES));
  if (Lanes::lane() == 0) p.out[run.item] = total;
}
