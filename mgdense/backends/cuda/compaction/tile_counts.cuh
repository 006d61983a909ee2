// A scan across thread blocks, with no barrier between them. Each tile has one word, which is 0,
// then its own count, and then the count up to its end. The two low bits say which.
#pragma once
#include "operands.cuh"

struct TileCounts {
  static constexpr u64 OWN = 1, SO_FAR = 2;
  u64* tickets;
  volatile u64* words;

  // Tiles are handed out in order, so whatever a thread block waits for has been started.
  int next_tile() const { return atomicAdd(tickets, 1); }

  void announce(int tile, int count) const { words[tile] = u64(count) << 2 | OWN; }

  // The sum over all earlier tiles. A whole warp must call it.
  i64 before(int tile, int count) const {
    const int lane = threadIdx.x % 32;
    i64 total = 0;
    for (int other = tile - 1 - lane;; other -= 32) {
      u64 word;
      do word = other < 0 ? SO_FAR : words[other];
      while (__any_sync(WARP, !word));
      const unsigned complete = __ballot_sync(WARP, word & SO_FAR);
      if (!(complete & ((1u << lane) - 1))) total += word >> 2;
      if (complete) break;
    }
    for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(WARP, total, distance);
    if (lane == 0) words[tile] = (total + count) << 2 | SO_FAR;
    return total;
  }
};
