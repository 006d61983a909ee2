// Merges states within a warp.
#pragma once
#include "operands.cuh"

// Merges each aligned group of `lanes` threads into its first. The whole warp must call it.
template <class AnyState> void merge_lanes(AnyState& state, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2) {
    unsigned halves[sizeof state / 4];
    memcpy(halves, &state, sizeof state);
#pragma unroll
    for (unsigned& half : halves) half = __shfl_down_sync(WARP, half, distance);
    AnyState other;
    memcpy(&other, halves, sizeof state);
    state.merge(other);
  }
}
