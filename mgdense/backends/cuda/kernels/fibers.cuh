// Walks rows (AXIS 1), columns (AXIS 0), or with AXIS -1 all elements as one fiber.
#pragma once
#include "program.cuh"

inline At along(const Space& space, i64 fiber, i64 position) {
  return AXIS < 0 ? space.locate(position) : AXIS ? space.at(fiber, position) : space.at(position, fiber);
}
inline i64 fiber_count(const Space& space) { return AXIS < 0 ? 1 : AXIS ? space.outer : space.inner; }
inline i64 fiber_length(const Space& space) { return AXIS < 0 ? space.size() : AXIS ? space.inner : space.outer; }

// Neighbouring threads that work on one item together.
template <int SIZE> struct Team {
  static i64 item() { return (i64(blockIdx.x) * THREADS + threadIdx.x) / SIZE; }
  static int lane() { return threadIdx.x % SIZE; }
  static unsigned mask() { return WARP >> (32 - SIZE) << (threadIdx.x % 32 - lane()); }
};

// The values at `first`, `first + step`, ... Past `stop`, the last one is repeated.
template <class Locate>
__forceinline__ void load_batch(Program::Loaded (&x)[LOADS_IN_FLIGHT], const Program& program, i64 first, i64 step, i64 stop, Locate locate) {
#pragma unroll
  for (int n = 0; n < LOADS_IN_FLIGHT; ++n) x[n] = program.load(locate(mg_minimum(first + n * step, stop - 1)));
}
