// Brings ROWS rows of a narrow operand to shared memory, with loads that follow its storage order.
#pragma once
#include "operands.cuh"

template <class Formula, int WIDTH, int ROWS, bool BY_ROWS> struct Narrow {
  static constexpr int STEP = THREADS / WIDTH;  // rows at a time, so that a thread keeps its column
  static constexpr int LOADS = BY_ROWS ? (ROWS + STEP - 1) / STEP : (ROWS * WIDTH + THREADS - 1) / THREADS;
  struct Share { typename Formula::Loaded values[LOADS]; };

  Space space;
  Formula formula;

  i64 height() const { return BY_ROWS ? space.outer : space.inner; }
  int rows_from(i64 top) const { return mg_minimum(height() - top, i64(ROWS)); }
  static int row(int n) { return BY_ROWS ? threadIdx.x / WIDTH + n * STEP : (threadIdx.x + n * THREADS) % ROWS; }
  static int column(int n) { return BY_ROWS ? threadIdx.x % WIDTH : (threadIdx.x + n * THREADS) / ROWS; }

  __forceinline__ void load(Share& share, i64 top) const {
    const auto each = [&](auto row_at) {
#pragma unroll
      for (int n = 0; n < LOADS; ++n) {
        const i64 down = row_at(n), across = min(column(n), WIDTH - 1);
        share.values[n] = formula.load(BY_ROWS ? space.at(down, across) : space.at(across, down));
      }
    };
    // Far from the end, a thread's rows are evenly spaced, and their addresses cost far less.
    if (BY_ROWS && top + (LOADS + 1) * STEP <= height()) each([&, first = top + row(0)](int n) { return first + n * STEP; });
    else each([&, last = rows_from(top) - 1](int n) { return top + min(row(n), last); });
  }

  template <int PITCH> static __forceinline__ void put(const Share& share, typename Formula::Result (&to)[ROWS][PITCH]) {
#pragma unroll
    for (int n = 0; n < LOADS; ++n) {
      const auto& x = share.values;
      if (BY_ROWS ? threadIdx.x < STEP * WIDTH && row(n) < ROWS : column(n) < WIDTH)
        to[row(n)][column(n)] = Formula::compute(Formula::deduplicated(x[n], x[n], x[BY_ROWS ? 0 : n], x[0])).out0;
    }
  }
};
