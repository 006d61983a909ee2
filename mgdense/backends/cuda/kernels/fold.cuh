// One thread's share of a reduction along an axis.
#pragma once
#include "states.cuh"

// For each of N results, adds the elements `locate(n, i)` for i = first, first + stride, ...
// below `stop`. All of a batch's loads start before any is used.
// A short fold is one batch, whose first SURE elements every thread has; they need no test.
template <int N, class Locate>
void fold(State (&states)[N], const Program& program, i64 first, i64 stop, int stride, Locate locate) {
  Program::Loaded loaded[N][BATCH];
  const auto batch = [&](auto inside) {
#pragma unroll
    for (int k = 0; k < N * BATCH; ++k)
      if (inside(k / N)) loaded[k % N][k / N] = program.load(locate(k % N, first + k / N * stride));
#pragma unroll
    for (int k = 0; k < N * BATCH; ++k)
      if (inside(k / N)) states[k % N].add(Program::compute(loaded[k % N][k / N]));
  };
  if constexpr (SURE == 0)
    for (; first + (BATCH - 1) * stride < stop; first += BATCH * stride) batch([](int) { return true; });
  const int left = stop - first;
  batch([&](int u) { return u < SURE || u * stride < left; });
#pragma unroll
  for (int n = 0; n < N; ++n) states[n].seal();
}
