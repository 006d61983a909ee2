// Scans each run, starting from the total of the runs before it.
#include "runs.cuh"

struct Params {
  Space space;
  Formula formula;
  Uniform<Total> identity;
  Runs runs;
  const Total* reached;  // where each run ends, by item
  const Total* carry;    // where each line starts
  Total* carry_out;
  Output out;
};

extern "C" __global__ void __launch_bounds__(THREADS) scan_runs(const Params p) {
  Run run;
  if (!p.runs.find(p.space, run)) return;
  const int lane = Lanes::lane();
  const auto locate = [&](i64 at) { return along(p.space, run.line, at); };
  Total so_far = run.number ? p.reached[run.item - (AXIS ? 1 : line_count(p.space))] : p.carry[run.line];
  for (i64 first = run.start; first < run.stop; first += LANES * LOADS_IN_FLIGHT) {
    Formula::Loaded x[LOADS_IN_FLIGHT];
    load_batch(x, p.formula, first + lane, LANES, run.stop, locate);
#pragma unroll
    for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
      const i64 at = first + n * LANES + lane;
      Total value = at < run.stop ? Total(Formula::compute(x[n]).out0) : p.identity.value;
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) {
        const Total earlier = __shfl_up_sync(Lanes::mask(), value, distance, LANES);
        if (lane >= distance) value = COMBINE(earlier, value);
      }
      value = COMBINE(so_far, value);
      if (at < run.stop) p.out.set(locate(at), mg_convert<Element>(value));
      if constexpr (LANES > 1) so_far = __shfl_sync(Lanes::mask(), value, LANES - 1, LANES);
      else so_far = value;
    }
  }
  if (lane == 0 && run.number + 1 == p.runs.count) p.carry_out[run.line] = so_far;
}
