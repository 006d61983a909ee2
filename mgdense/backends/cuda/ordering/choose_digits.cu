// Finds the digit at each rank of each line, as `ChooseDigit` says. A warp takes one rank.
#include "formula.cuh"

constexpr int DIGITS = 256, SHARE = DIGITS / 32;

struct Params {
  i64 items, windows, width;  // all the ranks; a line's windows, and its ranks
  i64 gap, length;
  const Count* counts;
  const i64 *lows, *ranks;
  i64 *next_lows, *next_ranks;
};

extern "C" __global__ void __launch_bounds__(THREADS) choose_digits(const Params p) {
  const i64 item = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32, line = item / p.width;
  if (item >= p.items) return;
  const int lane = threadIdx.x % 32;
  const i64* lows = p.lows + line * p.windows;
  const i64 low = lows[item % p.windows];
  i64 window = 0;
  for (i64 first = 0; first < p.windows; first += 32)
    window += __popc(__ballot_sync(WARP, first + lane < p.windows && lows[first + lane] < low));
  const Count* counts = p.counts + (line * p.windows + window) * DIGITS + lane * SHARE;
  i64 own = 0;
  for (int n = 0; n < SHARE; ++n) own += counts[n];
  i64 reached = own;
  for (int distance = 1; distance < 32; distance *= 2)
    if (const i64 earlier = __shfl_up_sync(WARP, reached, distance); lane >= distance) reached += earlier;
  const i64 total = __shfl_sync(WARP, reached, 31), rank = p.ranks[item];
  const auto put = [&](int digit, i64 left) { p.next_lows[item] = u64(low + digit) << p.gap, p.next_ranks[item] = left; };
  if (total < p.length) {
    if (lane == 31) put(DIGITS - 1, counts[SHARE - 1] + (p.length - total) - 1);
  } else if (rank < 0 || rank >= total) {
    if (lane == 31) put(0, -1);
  } else if (i64 left = rank - (reached - own); left >= 0 && left < own) {
    int n = 0;
    while (left >= i64(counts[n])) left -= counts[n++];
    put(lane * SHARE + n, left);
  }
}
