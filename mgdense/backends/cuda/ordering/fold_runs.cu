// Combines the values of each run, which may be those of listed positions.
#include "runs.cuh"

struct Params {
  Space space;
  Formula formula;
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
  const auto locate = [&](i64 at) { return along(p.space, run.line, PICKED ? p.picks[at] : at); };
  each_value(p.formula, run.start + Lanes::lane(), LANES, run.stop, locate, [&](Total value) {
    total = COMBINE(total, CENTRED ? (value - centre) * (value - centre) : value);
  });
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    total = COMBINE(total, __shfl_down_sync(Lanes::mask(), total, distance, LANES));
  if (Lanes::lane() == 0) p.out[run.item] = total;
}
