// One thread's share of a reduction along an axis.
#pragma once
#include "states.cuh"

// Adds the elements `locate(i)` for i = first, first + stride, ... below `stop`.
template <class Locate>
State fold(const Program& program, i64 first, i64 stop, i64 stride, Locate locate) {
  State state;
  Program::Loaded loaded[LOADS_IN_FLIGHT];
  for (; first + (LOADS_IN_FLIGHT - 1) * stride < stop; first += LOADS_IN_FLIGHT * stride) {
#pragma unroll
    for (int u = 0; u < LOADS_IN_FLIGHT; ++u) loaded[u] = program.load(locate(first + u * stride));
#pragma unroll
    for (int u = 0; u < LOADS_IN_FLIGHT; ++u) state.add(Program::compute(loaded[u]));
  }
  // The remainder is loaded as one batch too: in a short row it is everything.
#pragma unroll
  for (int u = 0; u < LOADS_IN_FLIGHT - 1; ++u)
    if (first + u * stride < stop) loaded[u] = program.load(locate(first + u * stride));
#pragma unroll
  for (int u = 0; u < LOADS_IN_FLIGHT - 1; ++u)
    if (first + u * stride < stop) state.add(Program::compute(loaded[u]));
  state.seal();
  return state;
}
