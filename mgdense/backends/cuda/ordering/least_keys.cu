// The positions of a short line's k least keys, by a tournament within a team.
//
// The line is cut into GROUPS groups of LANES keys. Lane g knows the least key left in group g, and
// lane j holds key j of every group. So a round looks at one key of each group, and then at one group.
#include "lines.cuh"

typedef Team<LANES> Lanes;
typedef Formula::Result Key;

struct Params {
  Space space;
  Formula formula;
  i64 k;
  i64* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) least_keys(const Params p) {
  constexpr Key MOST = ~Bits<Key>(0) >> 1;
  __shared__ Key held[GROUPS][THREADS + 1];
  const i64 lines = line_count(p.space), line = min(Lanes::item(), lines - 1);
  const int lane = Lanes::lane(), length = line_length(p.space);
  unsigned left = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const int at = group * LANES + lane;
    const Key key = Formula::compute(p.formula.load(along(p.space, line, min(at, length - 1)))).out0;
    held[group][threadIdx.x] = at < length ? key : MOST;
    left |= unsigned(at < length) << group;
  }
  __syncwarp();
  bool has_keys = lane * LANES < length;
  Key head = MOST;
  if (has_keys)
#pragma unroll
    for (int n = 0; n < LANES; ++n) head = min(head, held[lane][threadIdx.x - lane + n]);
  i64* out = p.out + (AXIS ? line * p.k : line);
  for (int round = p.k; round; --round, out += AXIS ? 1 : lines) {
    const Key least = Lanes::least(head);
    const int group = __ffs(Lanes::votes(has_keys && head == least)) - 1;
    const Key key = held[group][threadIdx.x];
    if (__ffs(Lanes::votes((left >> group & 1) && key == least)) - 1 == lane) {
      left ^= 1u << group;
      if (Lanes::item() < lines) *out = group * LANES + lane;
    }
    const bool stays = left >> group & 1, any_stays = Lanes::votes(stays);
    const Key next = Lanes::least(stays ? key : MOST);
    if (lane == group) head = next, has_keys = any_stays;
  }
}
