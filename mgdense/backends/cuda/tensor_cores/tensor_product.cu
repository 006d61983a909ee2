// A float32 product from float16 products on the tensor cores. The block's second THREADS threads
// fill stages with the operands' packed tiles, and its first multiply them.
//
// It gives two kernels, which compile side by side. The first lists the tiles that the guard
// refuses, and the PLAIN one makes those in float32.
#include "epilogue.cuh"
#include "guard.cuh"
#include "plain_run.cuh"

// A tile of the result, for one part of the inner dimension.
struct Item { int row, column, part, first_run, runs; };

struct Params {
  Left left;
  Right right;
  Epilogue epilogue;
  int tile_rows, tile_columns, runs_per_part, items;
  i64 triangle;  // only the tiles on and above the diagonal are made
  int* refused;  // a count, and then the items

  int count() const { return PLAIN ? uniform(refused[0]) : items; }

  // Bands of rows keep what runs at one time nearly square, and so in the L2 cache.
  Item item(int turn) const {
    constexpr unsigned BAND = 12;
    const unsigned number = PLAIN ? uniform(refused[1 + turn]) : turn, tiles = tile_rows * tile_columns;
    const unsigned part = number / tiles, tile = number % tiles, band = BAND * tile_columns;
    const unsigned top = tile / band * BAND, height = min(BAND, tile_rows - top);
    const int row = top + tile % band % height, column = tile % band / height, first = part * runs_per_part;
    const int runs = triangle && row > column ? 0 : min(runs_per_part, left.runs() - first);
    return {row, column, int(part), first, runs};
  }
  bool sides_are_same(const Item& item) const { return MIRRORED && (ONE_TILE || item.row == item.column); }
};

struct Shared {
  PackedTile packed[STAGES][2];
  Ranges ranges;
  Barrier filled[STAGES], emptied[STAGES];
};

// The stages of one item. A side that is not split here is copied, unless it is the other side.
// The loads of the next tile are in flight while this one is split.
template <bool SPLITS_LEFT, bool SPLITS_RIGHT>
__forceinline__ void fill_split(const Params& p, Shared& shared, const Item& item, Turn<STAGES>& turn) {
  constexpr int PREFETCHED = 2;  // runs ahead, to the L2 cache
  const int stop = item.first_run + item.runs;
  const bool copies_right = !SPLITS_RIGHT && !p.sides_are_same(item);
  Left::Share left;
  Right::Share right;
  const auto load_first = [&](int run) {
    if (SPLITS_LEFT) p.left.load(left, item.row, run);
    else if (SPLITS_RIGHT) p.right.load(right, item.column, run);
  };
  load_first(item.first_run);
#pragma unroll 1
  for (int run = item.first_run; run < stop; ++run, turn.advance()) {
    PackedTile(&packed)[2] = shared.packed[turn.stage];
    Barrier& filled = shared.filled[turn.stage];
    shared.emptied[turn.stage].wait(turn.parity ^ 1);
    if (!SPLITS_LEFT) copy_to_stage<Left::BYTES>(&packed[0], p.left.packed_tile(item.row, run), filled);
    if (copies_right) copy_to_stage<Right::BYTES>(&packed[1], p.right.packed_tile(item.column, run), filled);
    if (const int later = run + PREFETCHED; !AHEAD_LEFT && !AHEAD_RIGHT && later < stop) {
      if (SPLITS_LEFT) p.left.prefetch(item.row, later);
      if (SPLITS_RIGHT) p.right.prefetch(item.column, later);
    }
    float values[4][8];
    if (SPLITS_LEFT) {
      p.left.evaluate(left, run, values);
      Left::put_split(values, packed[0], [&] {
        if (SPLITS_RIGHT) p.right.load(right, item.column, run);
        else load_first(min(run + 1, stop - 1));
      });
    }
    if (SPLITS_RIGHT) {
      p.right.evaluate(right, run, values);
      Right::put_split(values, packed[1], [&] { load_first(min(run + 1, stop - 1)); });
    }
    if (SPLITS_LEFT || SPLITS_RIGHT) publish_shared();
    await_copies(), filled.arrive();
  }
}

__forceinline__ void fill_plain(const Params& p, Shared& shared, const Item& item, Turn<STAGES>& turn) {
#pragma unroll 1
  for (int run = item.first_run; run < item.first_run + item.runs; ++run, turn.advance()) {
    PackedTile(&packed)[2] = shared.packed[turn.stage];
    shared.emptied[turn.stage].wait(turn.parity ^ 1);
    p.left.put_plain(item.row, run, reinterpret_cast<PlainTile&>(packed[0]));
    if (!p.sides_are_same(item)) p.right.put_plain(item.column, run, reinterpret_cast<PlainTile&>(packed[1]));
    shared.filled[turn.stage].arrive();
  }
}

__forceinline__ void fill_stages(const Params& p, Shared& shared) {
  Turn<STAGES> turn;
  for (int number = blockIdx.x; number < p.count(); number += gridDim.x) {
    if (number + gridDim.x < p.count()) {
      const Item next = p.item(number + gridDim.x);
      if (!AHEAD_LEFT) p.left.prefetch(next.row, next.first_run);
      if (!AHEAD_RIGHT) p.right.prefetch(next.column, next.first_run);
    }
    const Item item = p.item(number);
    if (!item.runs) continue;
    if constexpr (PLAIN) fill_plain(p, shared, item, turn);
    else if (MIRRORED && !AHEAD_RIGHT && p.sides_are_same(item)) fill_split<!AHEAD_LEFT, false>(p, shared, item, turn);
    else fill_split<!AHEAD_LEFT, !AHEAD_RIGHT>(p, shared, item, turn);
  }
}

// One entry, by a whole warp.
__forceinline__ float exact_entry(const Params& p, const Item& item, int row, int column) {
  const int stop = min((item.first_run + item.runs) * RUN, p.left.depth());
  double sum = 0;
#pragma unroll 4
  for (int k = item.first_run * RUN + thread() % 32; k < stop; k += 32)
    sum = fma(double(p.left.value(item.row * TILE + row, k)), double(p.right.value(item.column * TILE + column, k)), sum);
  for (int by = 1; by < 32; by *= 2) sum += __shfl_xor_sync(WARP, sum, by);
  return sum;
}

__forceinline__ void multiply_stages(const Params& p, Shared& shared) {
  const int half = uniform(thread() / (THREADS / 2));
  Turn<STAGES> turn;
  for (int number = blockIdx.x; number < p.count(); number += gridDim.x) {
    const Item item = p.item(number);
    if (!item.runs) continue;
    const int second = !p.sides_are_same(item);
    const auto each_run = [&](auto add) {
      for (int left = item.runs; left; --left, turn.advance()) {
        if (left == 1) p.epilogue.prefetch(item.row, item.column);
        shared.filled[turn.stage].wait(turn.parity);
        add(shared.packed[turn.stage][0], shared.packed[turn.stage][second]);
        if (AHEAD_LEFT || AHEAD_RIGHT) publish_shared();  // or a copy could overtake our last reads
        shared.emptied[turn.stage].arrive();
      }
    };
    Totals totals = {};
    if constexpr (PLAIN) {
      each_run([&](const PackedTile& a, const PackedTile& b) {
        add_plain_run(totals, reinterpret_cast<const PlainTile&>(a), reinterpret_cast<const PlainTile&>(b));
      });
      transpose_totals(totals);
    } else {
      Guard guard;
      bool by_steps = false;  // as the last run needed, and so the next is likely to
      each_run([&](const PackedTile& a, const PackedTile& b) {
        if (by_steps) guard.note(a, b);
        else if (add_run<Left::PLANES, Right::PLANES>(totals, half, a, b, [&] { guard.note(a, b); })) return;
        add_run_by_steps<Left::PLANES, Right::PLANES>(totals, half, a, b);
        by_steps = is_peaked(sampled_range(a, b));
      });
      const auto exact = [&](int row, int column) { return exact_entry(p, item, row, column); };
      if (!guard.repair(totals, shared.ranges, exact)) {
        if (thread() == 0) p.refused[1 + atomicAdd(p.refused, 1)] = number;
        continue;
      }
    }
    p.epilogue.finish(totals, item.row, item.column, item.part);
  }
}

extern "C" __global__ void __launch_bounds__(2 * THREADS, 1) tensor_product(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  if (blockIdx.x >= p.count()) return;
  if (threadIdx.x < STAGES) shared.filled[thread()].start(), shared.emptied[thread()].start();
  publish_shared();
  __syncthreads();
  if (uniform(threadIdx.x / THREADS) == 0) {
#if HOPPER
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLYING_REGISTERS));
#endif
    multiply_stages(p, shared);
  } else {
#if HOPPER
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(256 - MULTIPLYING_REGISTERS));
#endif
    fill_stages(p, shared);
  }
}
