// What the generated RowFormula is built from. LANES threads take a row's columns in turn, SPAN at
// a time: one, or a pack of two-byte values.
#pragma once
#include "lanes.cuh"

constexpr int PER_LANE = (COLUMNS + LANES * SPAN - 1) / (LANES * SPAN) * SPAN;

#define EACH_COLUMN _Pragma("unroll") for (int k = 0; k < PER_LANE; ++k)

inline int column_of(int lane, int k) { return (k / SPAN * LANES + lane) * SPAN + k % SPAN; }
inline bool has_column(int lane, int k) { return column_of(LANES - 1, k) < COLUMNS || column_of(lane, k) < COLUMNS; }

// A column past the edge repeats an earlier one, and is left out of every sum.
inline At element(i64 row, int lane, int k) {
  const int column = has_column(lane, k) ? column_of(lane, k) : COLUMNS - SPAN + k % SPAN;
  return {row * COLUMNS + column, row, column};
}

// Two-byte values as they were loaded. To unpack them at once would wait for the load.
template <class T> struct Packed {
  uint2 packs[(PER_LANE + PACK - 1) / PACK];

  template <class Operand> void load(const Operand& operand, i64 row, int lane) {
    EACH_COLUMN if (k % PACK == 0) packs[k / PACK] = *reinterpret_cast<const uint2*>(operand.address(element(row, lane, k)));
  }
  T operator[](int k) const {
    T value;
    value.bits = (k & 2 ? packs[k / PACK].y : packs[k / PACK].x) >> k % 2 * 16;
    return value;
  }
};

// Merges the states of a row's threads, and gives each of them the result.
template <class AnyState, class Finish> auto row_result(AnyState& state, Finish finish) {
  state.seal(), merge_lanes(state, LANES < 32 ? LANES : 32);
  if constexpr (LANES <= 32) return decltype(finish())(__shfl_sync(WARP, finish(), 0, LANES));
  else {
    __shared__ u64 warps[THREADS / 32][(sizeof state + 7) / 8];
    __syncthreads();
    if (threadIdx.x % 32 == 0) memcpy(warps[threadIdx.x / 32], &state, sizeof state);
    __syncthreads();
    const int first = threadIdx.x / LANES * (LANES / 32);
    memcpy(&state, warps[first], sizeof state);
#pragma unroll
    for (int warp = 1; warp < LANES / 32; ++warp) {
      AnyState other;
      memcpy(&other, warps[first + warp], sizeof state);
      state.merge(other);
    }
    return finish();
  }
}
