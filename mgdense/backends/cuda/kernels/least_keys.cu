// The positions of a short fiber's k least keys. A team holds it in registers, and takes one a round.
#include "fibers.cuh"

typedef Team<LANES> Lanes;
typedef Program::Result Key;

struct Params {
  Space space;
  Program program;
  i64 k;
  i64* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) least_keys(const Params p) {
  const i64 fiber = Lanes::item(), fibers = fiber_count(p.space);
  if (fiber >= fibers) return;
  const int lane = Lanes::lane(), length = fiber_length(p.space);
  Key keys[ITEMS];
  unsigned left = 0;
#pragma unroll
  for (int n = 0; n < ITEMS; ++n) {
    keys[n] = Program::compute(p.program.load(along(p.space, fiber, min(n * LANES + lane, length - 1)))).out0;
    left |= unsigned(n * LANES + lane < length) << n;
  }
  for (int round = 0; round < p.k; ++round) {
    Key least = Key(~Bits<Key>(0) >> 1);
    int place = LANES * ITEMS;
#pragma unroll
    for (int n = ITEMS - 1; n >= 0; --n)
      if ((left >> n & 1) && keys[n] <= least) least = keys[n], place = n * LANES + lane;
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) {
      const Key other = __shfl_xor_sync(Lanes::mask(), least, distance, LANES);
      const int its_place = __shfl_xor_sync(Lanes::mask(), place, distance, LANES);
      if (other < least || (other == least && its_place < place)) least = other, place = its_place;
    }
    if (place % LANES == lane) {
      left ^= 1u << place / LANES;
      p.out[AXIS ? fiber * p.k + round : round * fibers + fiber] = place;
    }
  }
}
