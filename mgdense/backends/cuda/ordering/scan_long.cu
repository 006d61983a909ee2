// Scans long rows in one pass. A thread block takes a tile, and looks up the total of the tiles before it.
//
// Totals are posted for each tile, each 32 tiles, each 32 of those, and so on. A tile combines those
// that its number's digits name, so timing changes neither the order nor the bits.
#include "lines.cuh"

constexpr int TILE = THREADS * ITEMS, WARPS = THREADS / 32;

// Each word holds half of the bits and a flag, so no fence is needed between value and flag.
struct Posted {
  volatile u64 halves[2];

  void post(Total total) {
    u64 bits;
    memcpy(&bits, &total, sizeof bits);
    halves[0] = bits << 32 | 1, halves[1] = bits | 1;
  }
  Total awaited() const {
    u64 low, high;
    do low = halves[0], high = halves[1];
    while (!(low & high & 1));
    const u64 bits = high >> 32 << 32 | low >> 32;
    Total total;
    memcpy(&total, &bits, sizeof bits);
    return total;
  }
};

struct Params {
  Space space;
  Formula formula;
  Uniform<Total> identity;
  i64 tiles, posts;  // for each line
  unsigned* tickets;
  Posted* posted;
  const Total* carry;
  Total* carry_out;
  Output out;
};

inline Total scanned_in_warp(Total value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const Total earlier = __shfl_up_sync(WARP, value, distance); threadIdx.x % 32 >= distance) value = COMBINE(earlier, value);
  return value;
}

// The total of the earlier members of the tile's group of 32 at one level. A warp takes each
// level, and posts the total there if this tile completes it.
inline Total look_back(int level, Posted* posted, unsigned tile, unsigned count, Total total, Total identity) {
  const int lane = threadIdx.x % 32;
  const auto earlier = [&] {
    const int digit = tile % 32;
    return __shfl_sync(WARP, scanned_in_warp(lane < digit ? posted[tile - digit + lane].awaited() : identity), 31);
  };
  const bool completes = (tile + 1) % (1ull << 5 * level) == 0;
  for (; level && count > 1; --level, posted += count, count = (count + 31) / 32, tile /= 32)
    if (completes) total = COMBINE(earlier(), total);
  if (count == 1) return identity;
  if (completes && !lane) posted[tile].post(total);
  return earlier();
}

extern "C" __global__ void __launch_bounds__(THREADS) scan_long(const Params p) {
  // Values pass through here, from the threads that load neighbours to one that scans them, and back.
  __shared__ union { Formula::Result given; Element made; } staged[TILE + THREADS];
  __shared__ Total by_warp[WARPS], by_level[WARPS];
  __shared__ unsigned ticket;
  if (!threadIdx.x) ticket = atomicAdd(p.tickets, 1u);  // so every tile that this one awaits has started
  __syncthreads();
  const unsigned line = ticket / unsigned(p.tiles), tile = ticket % unsigned(p.tiles);
  const i64 start = i64(tile) * TILE;
  const int size = min(i64(TILE), p.space.inner - start), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Total carry = p.carry[line];
  const auto padded = [](int at) { return at + at / ITEMS; };
#pragma unroll
  for (int n = 0; n < ITEMS; ++n) {
    const int at = n * THREADS + threadIdx.x;
    staged[padded(at)].given = Formula::compute(p.formula.load(p.space.at(line, start + min(at, size - 1)))).out0;
  }
  __syncthreads();
  const Total identity = p.identity.value;
  auto* const own = staged + threadIdx.x * (ITEMS + 1);
  const int owned = size - int(threadIdx.x) * ITEMS;
  Total total = identity;
#pragma unroll
  for (int n = 0; n < ITEMS; ++n)
    if (n < owned) total = COMBINE(total, Total(own[n].given));
  total = scanned_in_warp(total);
  if (lane == 31) by_warp[warp] = total;
  const Total in_warp = __shfl_up_sync(WARP, total, 1);
  __syncthreads();
  const Total reached = scanned_in_warp(lane < WARPS ? by_warp[lane] : identity);
  const Total part = look_back(warp, p.posted + line * p.posts, tile, p.tiles, __shfl_sync(WARP, reached, 31), identity);
  if (!lane) by_level[warp] = part;
  __syncthreads();
  Total so_far = carry;
#pragma unroll
  for (int level = WARPS - 1; level >= 0; --level) so_far = COMBINE(so_far, by_level[level]);
  const Total in_tile = __shfl_sync(WARP, reached, max(warp - 1, 0));
  so_far = COMBINE(COMBINE(so_far, warp ? in_tile : identity), lane ? in_warp : identity);
#pragma unroll
  for (int n = 0; n < ITEMS; ++n)
    if (n < owned) so_far = COMBINE(so_far, Total(own[n].given)), own[n].made = mg_convert<Element>(so_far);
  if (tile + 1 == p.tiles && owned > 0 && owned <= ITEMS) p.carry_out[line] = so_far;
  __syncthreads();
#pragma unroll
  for (int n = 0; n < ITEMS; ++n)
    if (const int at = n * THREADS + threadIdx.x; at < size) p.out.set(p.space.at(line, start + at), staged[padded(at)].made);
}
