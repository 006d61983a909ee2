// The shared memory through which a pass by rows meets a wider matrix X, ROWS rows at a time.
#pragma once
#include "rows.cuh"

constexpr int ROWS = THREADS / LANES, PACKS = (WIDTH + PACK - 1) / PACK;
constexpr int SLICES = 2 * LANES;  // of X's columns, which pairs of rows are multiplied by apart

struct Shared {
  Pack<Element> rows[ROWS][PACKS | 1];
  Pack<Element> weights[FORWARD ? PACKS : 1][COLUMNS];
  Pack<Element> factors[ROWS][(COLUMNS + PACK - 1) / PACK];
  Element products[SLICES][ROWS][FORWARD ? COLUMNS | 1 : 2];  // the last sums pass through it too
};

inline Shared& shared_part() {
  extern __shared__ __align__(16) char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// An entry of X @ W.
inline Element staged_product(At at) {
  Element sum = 0;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) sum += shared_part().products[slice][threadIdx.x / LANES][at.inner];
  return sum;
}

// An entry of the E in X.T @ E.
inline void stage_factor(At at, Element value) {
  shared_part().factors[threadIdx.x / LANES][at.inner / PACK].item[at.inner % PACK] = value;
}
