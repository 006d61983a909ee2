// Flag, scan and move in one pass. The formula gives each element's flag and value. A thread block
// holds a tile's kept values back while it reads its next tile, so it seldom waits for the offset.
// Flags and offsets are stored too, so that scatter.cu can take over if `room` is too small.
#include "spans.cuh"
#include "tile_counts.cuh"

typedef decltype(Formula::Values::out1) Value;
constexpr int WARPS = THREADS / 32;
constexpr int WORDS = sizeof(Value) == 8 ? 16 : 32;  // of flags, in a warp's part of a tile
constexpr int PART = 32 * WORDS;
constexpr int BATCH = LOADS_IN_FLIGHT * PACKS_IN_FLIGHT < WORDS ? LOADS_IN_FLIGHT * PACKS_IN_FLIGHT : WORDS;

struct Params {
  Space space;
  Formula formula;
  Spans spans;  // of one chunk each
  i64 sampled;  // one chunk in so many has its flags already
  TileCounts counts;
  Value* out;
  i64 room;
};

// Reads a warp's part into `values`, and gives each of the first WORDS lanes a word of its flags.
inline unsigned read_part(const Params& p, i64 start, Value (&values)[WORDS]) {
  const int lane = threadIdx.x % 32;
  const int length = mg_maximum(mg_minimum(p.space.size() - start, i64(PART)), i64(0));
  const bool flagged = length && unsigned(start / CHUNK) % unsigned(p.sampled) == 0;
  unsigned own = flagged && lane < WORDS ? p.spans.flags[start / 32 + lane] : 0;
  const auto read = [&](auto inside, auto flag) {
#pragma unroll
    for (int word = 0; word < WORDS; word += BATCH) {
      Formula::Loaded loaded[BATCH];
#pragma unroll
      for (int u = 0; u < BATCH; ++u)
        if (inside(word + u)) loaded[u] = p.formula.load(p.space.locate(start + lane + (word + u) * 32));
#pragma unroll
      for (int u = 0; u < BATCH; ++u) {
        const Formula::Values pair = Formula::compute(loaded[u]);
        const unsigned bits = __ballot_sync(WARP, flag(word + u, pair));
        if (lane == word + u) own = bits;
        values[word + u] = pair.out1;
      }
    }
  };
  const auto inside = [&](int word) { return word * 32 + lane < length; };
  if (length == PART && !flagged)
    read([](int) { return true; }, [](int, const Formula::Values& pair) { return bool(pair.out0); });
  else
    read(inside, [&](int word, const Formula::Values& pair) {
      const bool stored = __shfl_sync(WARP, own, word) >> lane & 1;
      return flagged ? stored : inside(word) && pair.out0;
    });
  return own;
}

// Packs the flagged values together. The rest go to spare places, which is cheaper than a branch.
inline void hold(unsigned own, const Value (&values)[WORDS], Value (&held)[PART + 32]) {
  const unsigned lane = threadIdx.x % 32, own_bit = 1u << lane;
  unsigned written = 0;
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    const unsigned bits = __shfl_sync(WARP, own, word), place = written + __popc(bits & (own_bit - 1));
    held[bits & own_bit ? place : PART + lane] = values[word];
    written += __popc(bits);
  }
}

struct Kept { int tile, in_tile, by_earlier_warps, by_warp; };

extern "C" __global__ void __launch_bounds__(THREADS, 4) select_one_pass(const Params p) {
  __shared__ Value held[WARPS][PART + 32];
  __shared__ i64 tile_offset;
  __shared__ int ticket, by_warp[WARPS];
  // The shuffles tell the compiler that a value is the same across the warp.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
  const auto start_of = [&](int tile) { return (i64(tile) * WARPS + warp) * PART; };
  if (threadIdx.x == 0) ticket = p.counts.next_tile();
  __syncthreads();
  for (Kept last = {-1};;) {
    Kept now = {__shfl_sync(WARP, ticket, 0)};
    const bool more = i64(now.tile) * WARPS * PART < p.space.size();
    Value values[WORDS];
    const unsigned own = read_part(p, start_of(now.tile), values);
    now.by_warp = __popc(own);
    for (int distance = 16; distance; distance /= 2) now.by_warp += __shfl_xor_sync(WARP, now.by_warp, distance);
    if (lane == 0) by_warp[warp] = now.by_warp;
    __syncthreads();
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      if (other == warp) now.by_earlier_warps = now.in_tile;
      now.in_tile += by_warp[other];
    }
    if (more && threadIdx.x == 0) p.counts.announce(now.tile, now.in_tile);
    if (more && lane < WORDS) p.spans.flags[start_of(now.tile) / 32 + lane] = own;
    if (warp == 0) {
      const i64 before = last.tile < 0 ? 0 : p.counts.before(last.tile, last.in_tile);
      // Only now, or later tiles would wait for one that nobody is reading yet.
      if (lane == 0) tile_offset = before, ticket = p.counts.next_tile();
    }
    __syncthreads();
    const i64 offset = tile_offset + last.by_earlier_warps, start = start_of(last.tile);
    if (last.tile >= 0 && lane == 0 && start % CHUNK == 0) p.spans.counts[start / CHUNK] = offset;
    if (offset + last.by_warp <= p.room) {
      // Rotated, so that the warp's stores start on a cache line.
#pragma unroll 4
      for (int i = lane - int(offset % 32); i < last.by_warp; i += 32)
        if (i >= 0) p.out[offset + i] = held[warp][i];
    }
    if (!more) return;
    __syncwarp();
    hold(own, values, held[warp]);
    last = now;
  }
}
