// Evaluates a formula into an array, optionally at rows or columns that a list picks.
#include "formula.cuh"

struct Params {
  Space space;
  Formula formula;
  Output out;
  const i64* picks;
};

inline At source(const Params& p, At at) {
  if constexpr (PICK_OUTER) at.outer = p.picks[at.outer];
  if constexpr (PICK_INNER) at.inner = p.picks[at.inner];
  return at;
}

extern "C" __global__ void __launch_bounds__(THREADS) map(const Params p) {
  const i64 packs = p.space.size() / PACK;
  const i64 first = i64(blockIdx.x) * (THREADS * PACKS_IN_FLIGHT) + threadIdx.x;
  Formula::Loaded loaded[PACKS_IN_FLIGHT][PACK];
  At at[PACKS_IN_FLIGHT][PACK];
#pragma unroll
  for (int u = 0; u < PACKS_IN_FLIGHT; ++u) {
    if (first + u * THREADS >= packs) continue;
    p.space.locate_pack(first + u * THREADS, at[u]);
    At from[PACK];
#pragma unroll
    for (int v = 0; v < PACK; ++v) from[v] = source(p, at[u][v]);
    p.formula.load_pack(from, loaded[u]);
  }
#pragma unroll
  for (int u = 0; u < PACKS_IN_FLIGHT; ++u) {
    if (first + u * THREADS >= packs) continue;
    Pack<Formula::Result> pack;
#pragma unroll
    for (int v = 0; v < PACK; ++v) pack.item[v] = Formula::compute(loaded[u][v]).out0;
    p.out.set_pack(at[u], pack);
  }
  if (first < p.space.size() % PACK) {
    const At last = p.space.locate(packs * PACK + first);
    p.out.set(last, Formula::compute(p.formula.load(source(p, last))).out0);
  }
}
