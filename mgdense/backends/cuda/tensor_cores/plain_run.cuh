// One run of a tile in plain float32. Two rows by 32 columns would be bound by shared memory, so
// until `transpose_totals` each thread keeps eight rows by two packs: those of four threads, and a quarter
// of their columns.
#pragma once
#include "tensor_cores.cuh"

// In `totals[h][2 * n + pack]`, where n counts the four threads.
__forceinline__ void add_plain_run(Totals& totals, const PlainTile& a, const PlainTile& b) {
  const int top = line_stored_at(thread() / 32 * 16 + thread() % 32 / 16 * 4), left = first_column(thread() % 16 / 4 * 2);
  Totals sums = {};
#pragma unroll 2
  for (int k = 0; k < RUN; ++k) {
    const Pack<float> columns[2] = {reinterpret_cast<const Pack<float>&>(b.values[k][left]),
                                    reinterpret_cast<const Pack<float>&>(b.values[k][left + 16])};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const auto rows = reinterpret_cast<const float2&>(a.values[k][top + line_stored_at(n)]);
#pragma unroll
      for (int at = 0; at < 16; ++at) {
        const int h = at / 8, pack = at / PACK % 2, v = at % PACK;
        float& sum = sums[h][2 * n + pack][v];
        sum = fmaf(h ? rows.y : rows.x, columns[pack].item[v], sum);
      }
    }
  }
#pragma unroll
  for (int n = 0; n < 64; ++n) totals[n / 32][n / PACK % 8][n % PACK] += sums[n / 32][n / PACK % 8][n % PACK];
}

// Transposes the totals among each four threads, which gives them the usual layout.
__forceinline__ void transpose_totals(Totals& totals) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = thread() / 4 & bit;
#pragma unroll
    for (int at = 0; at < 64; ++at) {
      const int h = at / 32, pack = at / PACK % 8, v = at % PACK;
      if (pack / 2 & bit) continue;
      float &lower = totals[h][pack][v], &upper = totals[h][pack + 2 * bit][v];
      const float received = __shfl_xor_sync(WARP, is_upper ? lower : upper, 4 * bit);
      if (is_upper) lower = received;
      else upper = received;
    }
  }
}
