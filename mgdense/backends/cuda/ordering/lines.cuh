// Walks rows (AXIS 1), columns (AXIS 0), or with AXIS -1 all elements as one line.
#pragma once
#include "formula.cuh"

inline At along(const Space& space, i64 line, i64 position) {
  return AXIS < 0 ? space.locate(position) : AXIS ? space.at(line, position) : space.at(position, line);
}
inline i64 line_count(const Space& space) { return AXIS < 0 ? 1 : AXIS ? space.outer : space.inner; }
inline i64 line_length(const Space& space) { return AXIS < 0 ? space.size() : AXIS ? space.inner : space.outer; }

// Neighbouring threads that work on one item together.
template <int SIZE> struct Team {
  static i64 item() { return (i64(blockIdx.x) * THREADS + threadIdx.x) / SIZE; }
  static int lane() { return threadIdx.x % SIZE; }
  static unsigned mask() { return WARP >> (32 - SIZE) << (threadIdx.x % 32 - lane()); }

  // All of the warp must call these two.
  static unsigned votes(bool yes) { return (__ballot_sync(WARP, yes) & mask()) >> (threadIdx.x % 32 - lane()); }
  template <class T> static T least(T value) {
#pragma unroll
    for (int distance = SIZE / 2; distance; distance /= 2) value = min(value, __shfl_xor_sync(WARP, value, distance));
    return value;
  }
};

// The values at `first`, `first + step`, ... Past `stop`, the last one is repeated.
template <class Locate>
__forceinline__ void load_batch(Formula::Loaded (&x)[LOADS_IN_FLIGHT], const Formula& formula, i64 first, i64 step, i64 stop, Locate locate) {
#pragma unroll
  for (int n = 0; n < LOADS_IN_FLIGHT; ++n) x[n] = formula.load(locate(mg_minimum(first + n * step, stop - 1)));
}

// Visits them in order. Whole batches skip the bounds, which cost as much as the rest of a light kernel.
template <class Locate, class Visit>
__forceinline__ void each_value(const Formula& formula, i64 first, int step, i64 stop, Locate locate, Visit visit) {
  Formula::Loaded x[LOADS_IN_FLIGHT];
  for (; first + (LOADS_IN_FLIGHT - 1) * step < stop; first += LOADS_IN_FLIGHT * step) {
#pragma unroll
    for (int n = 0; n < LOADS_IN_FLIGHT; ++n) x[n] = formula.load(locate(first + n * step));
#pragma unroll
    for (int n = 0; n < LOADS_IN_FLIGHT; ++n) visit(Formula::compute(x[n]).out0);
  }
  if (first >= stop) return;
  load_batch(x, formula, first, step, stop, locate);
#pragma unroll
  for (int n = 0; n < LOADS_IN_FLIGHT - 1; ++n)
    if (first + n * step < stop) visit(Formula::compute(x[n]).out0);
}
