// Ways to find a value's bin, which is negative if it has none. Each is made for one fiber.
#pragma once
#include "fibers.cuh"

typedef Program::Result Value;

struct Table {
  const void* entries;
  i64 length;  // for each fiber
  i64 shift;
};

struct OwnValue {
  OwnValue(const Table&, i64) {}
  i64 operator()(Value value) const { return value; }
};

// Even edges need no search: a guess is checked against its two neighbours.
struct BetweenEdges {
  const Value* edges;
  i64 count;
  Value first;
  float scale;

  BetweenEdges(const Table& table, i64) : edges(static_cast<const Value*>(table.entries)), count(table.length) {
    first = edges[0];
    scale = float(count - 1) / float(mg_subtract(edges[count - 1], first));
  }
  i64 operator()(Value value) const {
    if (value != value) return -1;
    const int guess = fminf(fmaxf(float(mg_subtract(value, first)) * scale, 0.0f), 1 << 24);
    if (guess + 1 < count && edges[guess] <= value && value < edges[guess + 1]) return guess + 1;
    i64 passed = 0;
    for (i64 length = count; length;) {
      const i64 half = length / 2;
      if (edges[passed + half] <= value) passed += half + 1, length -= half + 1;
      else length = half;
    }
    return passed;
  }
};

constexpr int DIGITS = 256;

// For a key, the first window of DIGITS that holds its top bits, and their place in it.
// HELD is the number of windows, if they are few enough for registers.
template <int HELD, class Key = Value> struct InWindows {
  Key lows[HELD];
  int shift;

  InWindows(const Table& table, i64 fiber) : shift(table.shift) {
#pragma unroll
    for (int n = 0; n < HELD; ++n) lows[n] = static_cast<const i64*>(table.entries)[fiber * HELD + n];
  }
  i64 operator()(Key key) const {
    int bin = -1;
#pragma unroll
    for (int n = HELD - 1; n >= 0; --n)
      if (const auto digit = Bits<Key>(key >> shift) - Bits<Key>(lows[n]); digit < DIGITS) bin = n * DIGITS + int(digit);
    return bin;
  }
};

template <class Key> struct InWindows<0, Key> {
  const i64* lows;
  i64 count;
  int shift;

  InWindows(const Table& table, i64 fiber)
      : lows(static_cast<const i64*>(table.entries) + fiber * table.length), count(table.length), shift(table.shift) {}
  i64 operator()(Key key) const {
    const i64 top = key >> shift;
    i64 first = 0;
    for (i64 length = count; length > 1; length -= length / 2)
      if (lows[first + length / 2 - 1] + (DIGITS - 1) < top) first += length / 2;
    const u64 digit = u64(top) - u64(lows[first]);
    return digit < DIGITS ? first * DIGITS + i64(digit) : -1;
  }
};
