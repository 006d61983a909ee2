// What the generated RowProgram is built from. A thread's k-th column is lane + k * LANES.
#pragma once
#include "lanes.cuh"

constexpr int PER_LANE = (COLUMNS + LANES - 1) / LANES;

#define EACH_COLUMN _Pragma("unroll") for (int k = 0; k < PER_LANE; ++k)

inline bool has_column(int lane, int k) { return (k + 1) * LANES <= COLUMNS || lane + k * LANES < COLUMNS; }

// A column past the edge repeats the last one, and is left out of every sum.
inline At element(i64 row, int lane, int k) {
  const int column = has_column(lane, k) ? lane + k * LANES : COLUMNS - 1;
  return {row * COLUMNS + column, row, column};
}

// The value of the row's first thread, in each of its threads.
template <class T> T to_row(T value) { return __shfl_sync(WARP, value, 0, LANES); }
