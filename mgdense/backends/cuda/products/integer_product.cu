// An exact matrix product for integers, which cuBLAS lacks. It serves masks and labels, not speed.
#include "formula.cuh"

struct Params {
  Space space;
  Memory<Element, STRIDED, false> a, b, out;
  i64 depth, add;
};

extern "C" __global__ void __launch_bounds__(THREADS) integer_product(const Params p) {
  const i64 flat = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (flat >= p.space.size()) return;
  const At at = p.space.locate(flat);
  Element total = p.add ? p.out.get(at) : 0;
  for (i64 k = 0; k < p.depth; ++k)
    total = mg_add(total, mg_multiply(p.a.get({0, at.outer, k}), p.b.get({0, k, at.inner})));
  p.out.set(at, total);
}
