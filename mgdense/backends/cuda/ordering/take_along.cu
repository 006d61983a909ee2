// Evaluates each line at its own list of positions.
#include "lines.cuh"

struct Params {
  Space space;
  Formula formula;
  Space listed;
  const i64* positions;
  Formula::Result* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) take_along(const Params p) {
  const i64 item = Team<1>::item();
  if (item >= p.listed.size()) return;
  const At at = p.listed.locate(item);
  p.out[item] = Formula::compute(p.formula.load(along(p.space, AXIS ? at.outer : at.inner, p.positions[item]))).out0;
}
