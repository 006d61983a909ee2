// What becomes of a product's tile while it is in registers: a formula, then a store or a reduction.
#pragma once
#include "formula.cuh"
#include "tensor_cores.cuh"
#if REDUCES
#include "states.cuh"
#endif

// Four threads store the first `width` values of a tile's row. Where it starts inside a pack, they
// pass values on to each other: stores of single values would take five times as long.
template <bool ALIGNED, class T> __forceinline__ void store_row(T* row, const Pack<T> (&packs)[8], int width) {
  const int first = first_column(0), shift = ALIGNED ? 0 : -(u64(row) / sizeof(T)) % PACK;
#pragma unroll
  for (int pack = 0; pack < 8; ++pack) {
    Pack<T> moved = packs[pack];
    if constexpr (!ALIGNED) {
      T both[2 * PACK - 1];
#pragma unroll
      for (int v = 0; v < PACK; ++v) {
        both[v] = packs[pack].item[v];
        if (pack == 0 && first == 0 && v < min(shift, width)) row[v] = both[v];
        if (v + 1 == PACK) continue;
        u64 bits = 0;
        const T sent = first ? both[v] : packs[(pack + 1) % 8].item[v];
        memcpy(&bits, &sent, sizeof sent);
        bits = sizeof(T) > 4 ? __shfl_sync(WARP, bits, first / PACK + 1, 4) : __shfl_sync(WARP, unsigned(bits), first / PACK + 1, 4);
        memcpy(&both[PACK + v], &bits, sizeof sent);
      }
#pragma unroll
      for (int v = 0; v < PACK; ++v) moved.item[v] = shift & 2 ? (shift & 1 ? both[v + 3] : both[v + 2]) : shift & 1 ? both[v + 1] : both[v];
    }
    const int column = 16 * pack + first + shift;
    if (column + PACK <= width) reinterpret_cast<Pack<T>&>(row[column]) = moved;
    else if (!ALIGNED) {
#pragma unroll
      for (int v = 0; v < PACK - 1; ++v)
        if (column + v < width) row[column + v] = moved.item[v];
    }
  }
}

struct Epilogue {
  Space space;
  Formula formula;  // the product is its one crossed operand
#if REDUCES
  Destination to;  // a state for each row and column of tiles, or for each warp
#else
  Output out;
  i64 part_rows;  // the results for parts of the inner dimension lie this far below each other
#endif

  void prefetch(int tile_row, int tile_column) const {
#pragma unroll
    for (int n = thread(); n < 4 * TILE; n += THREADS)
      formula.prefetch(space.nearest(tile_row * TILE + n / 4, tile_column * TILE + n % 4 * 32));
  }

  __forceinline__ void finish(const Totals& totals, int tile_row, int tile_column, int part) const {
#if REDUCES
    State states[2];
#endif
    Formula::Loaded loaded[2][8][PACK];
    const auto load = [&](int h) {
#pragma unroll
      for (int pack = 0; pack < 8; ++pack) {
        At at[PACK];
        space.nearest_pack<WHOLE_PACKS>(tile_row * TILE + first_row() + h, tile_column * TILE + first_column(pack), at);
        formula.load_pack(at, loaded[h][pack]);
      }
    };
    constexpr bool AT_ONCE = WHOLE_PACKS && PACKS_IN_FLIGHT >= 4;  // where registers allow
    if (AT_ONCE) load(0), load(1);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = tile_row * TILE + first_row() + h;
      if (!AT_ONCE) load(h);
      const int width = row < int(space.outer) ? min(int(space.inner) - tile_column * TILE, TILE) : 0;
      Pack<Formula::Result> results[8];
#pragma unroll
      for (int n = 0; n < 8 * PACK; ++n) {
        const int pack = n / PACK, v = n % PACK;
        Formula::fill_crossed({totals[h][pack][v]}, loaded[h][pack][v]);
        const Formula::Values values = Formula::compute(loaded[h][pack][v]);
        results[pack].item[v] = values.out0;
#if REDUCES
        if (first_column(pack) + (WHOLE_PACKS ? 0 : v) < width) states[h].add(values);
#endif
      }
#if !REDUCES
      store_row<Output::IS_ALIGNED>(out.address(space.at(part * part_rows + row, tile_column * TILE)), results, width);
#endif
    }
#if REDUCES
    states[0].seal(), states[1].seal();
    if (BY_ROWS) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int row = tile_row * TILE + first_row() + h;
        merge_lanes(states[h], 4);
        if (thread() % 4 == 0 && row < int(space.outer)) to.put(tile_column, row, states[h]);
      }
    } else {
      states[0].merge(states[1]);
      merge_lanes(states[0], 32);
      if (thread() % 32 == 0) to.put(tile_row, tile_column * (THREADS / 32) + thread() / 32, states[0]);
    }
#endif
  }
};
