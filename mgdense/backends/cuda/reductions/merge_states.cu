// The second stage of a reduction: merges `parts` states for each kept element.
#include "states.cuh"

struct Params {
  const u64* partials;
  i64 parts;
  Destination to;
  i64 width, height;
};

extern "C" __global__ void __launch_bounds__(THREADS) merge_states(const Params p) {
  const int width = p.width, height = p.height, row = threadIdx.x / width;
  const i64 index = i64(blockIdx.x) * width + threadIdx.x % width;
  const bool active = row < height && index < p.to.kept;
  State state;
#pragma unroll 4
  for (i64 part = row; active && part < p.parts; part += height) {
    Words w;
#pragma unroll
    for (int k = 0; k < WORDS; ++k) w.word[k] = p.partials[(part * WORDS + k) * p.to.kept + index];
    state.merge(state_of(w));
  }
  merge_rows(state, width, height);
  if (active && row == 0) p.to.put(0, index, state);
}
