// Ways to find a value's bin, which is negative if it has none. Each is made for one line.
#pragma once
#include "lines.cuh"

typedef Formula::Result Value;
constexpr int DIGITS = 256;

struct Table {
  const void* entries;
  i64 length;  // for each line
  i64 shift, skipped;
};

struct OwnValue {
  u64 bins;

  OwnValue(const Table&, i64, i64 bins) : bins(bins) {}
  i64 operator()(Value value) const { return u64(i64(value)) < bins ? value : -1; }
};

// Even edges need no search. A value's `place` never falls as it rises, and edge n has a place within
// `slack` of n. So a value whose place is further than that from any integer needs no edge at all.
struct BetweenEdges {
  static constexpr int MOST_CHECKED = 4096;
  const Value* edges;
  i64 count;
  Value first;
  float scale, slack = 1, end = 0;

  // All of the warp must call it.
  BetweenEdges(const Table& table, i64, i64) : edges(static_cast<const Value*>(table.entries)), count(table.length) {
    first = edges[0];
    scale = float(count - 1) / distance(edges[count - 1]);
    if (count > MOST_CHECKED) return;
    float worst = 0;
    for (int n = threadIdx.x % 32; n < count; n += 32) worst = fmaxf(worst, fminf(fabsf(place(edges[n]) - n), 1));  // 1 for NaN
    slack = -Team<32>::least(-worst), end = count - 1;
  }
  float distance(Value value) const { return is_real<Value> ? float(value - first) : float(value) - float(first); }  // integers could wrap
  float place(Value value) const { return distance(value) * scale; }

  auto operator()(Value value) const {
    const float at = place(value), nearest = rintf(at);
    if (fabsf(at - nearest) > slack && at > 0 && at < end) return Bin(int(at) + 1);
    return by_edges(value, fminf(fmaxf(at, 0), 1 << 24));
  }
  Bin by_edges(Value value, int guess) const {
    if (value != value) return -1;
    if (guess + 1 < count && edges[guess] <= value && value < edges[guess + 1]) return guess + 1;
    if (value < first) return 0;
    if (value >= edges[count - 1]) return count;
    Bin passed = 0;
#pragma unroll 1
    for (Bin length = count; length;) {
      const Bin half = length / 2;
      if (edges[passed + half] <= value) passed += half + 1, length -= half + 1;
      else length = half;
    }
    return passed;
  }
};

// For a key, the window of DIGITS that holds its top bits, and their place in it. A window's number
// is how many start below it. With SKIPS, one key has no bin.
// HELD is the number of windows, if they are few enough for registers. Otherwise they must ascend.
template <int HELD, bool SKIPS, class Key = Value> struct InWindows {
  Key lows[HELD], skipped;
  int shift, starts[HELD] = {};

  InWindows(const Table& table, i64 line, i64) : skipped(table.skipped), shift(table.shift) {
#pragma unroll
    for (int n = 0; n < HELD; ++n) lows[n] = static_cast<const i64*>(table.entries)[line * HELD + n];
#pragma unroll
    for (int n = 0; n < HELD * HELD; ++n) starts[n / HELD] += lows[n % HELD] < lows[n / HELD] ? DIGITS : 0;
  }
  int operator()(Key key) const {
    int bin = -1;
#pragma unroll
    for (int n = 0; n < HELD; ++n)
      if (const auto digit = Bits<Key>(key >> shift) - Bits<Key>(lows[n]); digit < DIGITS) bin = starts[n] + int(digit);
    return SKIPS && key == skipped ? -1 : bin;
  }
};

template <bool SKIPS, class Key> struct InWindows<0, SKIPS, Key> {
  const i64* lows;
  i64 count, skipped;
  int shift;

  InWindows(const Table& table, i64 line, i64)
      : lows(static_cast<const i64*>(table.entries) + line * table.length), count(table.length), skipped(table.skipped), shift(table.shift) {}
  i64 operator()(Key key) const {
    const i64 top = key >> shift;
    i64 first = 0;
    for (i64 length = count; length > 1; length -= length / 2)
      if (lows[first + length / 2 - 1] + (DIGITS - 1) < top) first += length / 2;
    const u64 digit = u64(top) - u64(lows[first]);
    return digit < DIGITS && !(SKIPS && key == skipped) ? first * DIGITS + i64(digit) : -1;
  }
};
