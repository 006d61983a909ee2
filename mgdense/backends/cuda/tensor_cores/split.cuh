// Splits float32 values for the tensor cores, as scale * (hi + lo) with hi and lo in float16.
// The unit is a packed tile: TILE lines (rows of A, or columns of B) by a RUN of the inner dimension.
#pragma once
#include "mma.cuh"

constexpr int TILE = 128, RUN = 64;

// The same bytes in global and in shared memory.
struct PackedTile {
  float scale[TILE];  // a power of two
  // The high half of a float that bounds the line's magnitudes; PEAKED, if a few values dwarf the
  // others in any of 16 lines; and how many values are too small to keep all their digits.
  unsigned range[TILE];
  uint4 planes[2][TILE][RUN / 8];  // hi and lo, with the 128-byte swizzle that wgmma reads
};

constexpr unsigned PEAKED = 0x100, LOST_MASK = 0xff;

// The scale that takes such a bound to between 2^15 and 2^16. The least one keeps a run's sum,
// times one scale, clear of float32's denormals.
inline float scale_for(unsigned top) { return __uint_as_float(max(top & 0x7f800000, (127u - 60) << 23) - (15 << 23)); }

// The values themselves, by inner index, for a tile that is made in plain float32.
struct PlainTile { float values[RUN][TILE + 4]; };
static_assert(sizeof(PlainTile) == sizeof(PackedTile));

// Lines are stored in an order that leaves each thread of a product four neighbouring columns.
inline int stored_line(int line) { return (line & 96) + (line & 3) * 8 + (line >> 1 & 6) + (line >> 4 & 1); }
inline int line_stored_at(int at) { return (at & 96) + (at & 1) * 16 + (at & 6) * 2 + (at >> 3 & 3); }

// Bits whose high half is at least each magnitude's, or else NaN's.
inline unsigned upper_bound(const float (&x)[8]) {
  float top = fabsf(x[0]);
#pragma unroll
  for (int i = 1; i < 8; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(fabsf(x[i])));
  return __float_as_uint(top) + 0xffff;
}

// a / b in three instructions where b is shared. What overflows on the way is not finite, and so
// goes to the plain product.
inline float quick_quotient(float a, float b) {
  float inverse;
  asm("rcp.approx.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  const float quotient = a * inverse;
  return fmaf(fmaf(-b, quotient, a), inverse, quotient);
}

// Which of the THREADS that split. It is read afresh, or what follows from it would be hoisted out
// of the loops and spilled.
inline unsigned splitter() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % THREADS;
}

// An operand as lines by the inner dimension. DEEP says that the inner one is contiguous. With one
// plane, its values have at most 11 bits. THREADS threads share a packed tile: each takes four lines
// by eight inner positions, the same eight for both operands. If it DIVIDES last, the formula also
// gives the dividend and the divisor.
template <class Formula, bool DEEP, bool WHOLE_PACKS, int PLANES_, bool DIVIDES> struct Side {
  static constexpr int PLANES = PLANES_;
  static constexpr int BYTES = sizeof(PackedTile) - (2 - PLANES) * sizeof(PackedTile::planes[0]);
  typedef typename Formula::Loaded Loaded;
  // As words, since narrower values would be unpacked at once, which waits for their load.
  struct Share { unsigned packs[8][sizeof(Loaded)]; };

  Space space;
  Formula formula;
  char* packed;  // by tile and then by run, if they are made ahead

  int lines() const { return DEEP ? space.outer : space.inner; }
  int depth() const { return DEEP ? space.inner : space.outer; }
  int runs() const { return (depth() + RUN - 1) / RUN; }
  char* packed_tile(int tile, int run) const { return packed + (i64(tile) * runs() + run) * BYTES; }

  static int first_line() { return splitter() / 32 * 16 + 4 * (DEEP ? splitter() % 32 / 8 : splitter() % 4); }
  static int chunk() { return DEEP ? splitter() % 8 : splitter() % 32 / 4; }
  static int position(int i) { return i / 4 * 32 + 4 * chunk() + i % 4; }

  At at(int line, int k) const { return DEEP ? space.nearest(line, k) : space.nearest(k, line); }
  float value(int line, int k) const { return Formula::compute(formula.load(at(line, k))).out0; }

  void prefetch(int tile, int run) const {
    const int t = splitter();
    formula.prefetch(at(tile * TILE + (DEEP ? t / 2 : t % 4 * 32), run * RUN + (DEEP ? t % 2 * 32 : t / 4)));
  }

  __forceinline__ void load_pack(const At (&at)[PACK], unsigned (&words)[sizeof(Loaded)]) const {
    Loaded pack[PACK];
    formula.load_pack(at, pack);
    memcpy(words, pack, sizeof pack);
  }

  // Only the last run can overhang, and the others' addresses then take two instructions each.
  __forceinline__ void load(Share& share, int tile, int run) const {
    const unsigned line = tile * TILE + first_line(), k = run * RUN;
    if (__builtin_expect(k + RUN <= depth(), true)) {
      const i64 first = k + position(0);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        At pack[PACK];
        if (!DEEP) space.nearest_pack<WHOLE_PACKS>(0, line, pack);
#pragma unroll
        for (int v = 0; v < PACK; ++v)
          pack[v] = DEEP ? space.at(min(line + n / 2, lines() - 1u), first + n % 2 * 32 + v)
                         : space.at(first + (n / 4 * 32 + n % 4), pack[v].inner);
        load_pack(pack, share.packs[n]);
      }
      return;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      At pack[PACK];
      if (DEEP) space.nearest_pack<WHOLE_PACKS>(line + n / 2, k + position(n % 2 * 4), pack);
      else space.nearest_pack<WHOLE_PACKS>(k + position(n), line, pack);
      load_pack(pack, share.packs[n]);
    }
  }

  // Lines past the edge repeat earlier ones, and inner positions past it are zero.
  template <bool EXACT = false> __forceinline__ void evaluate(const Share& share, int run, float (&x)[4][8]) const {
    Loaded p[8][PACK];
    memcpy(p, share.packs, sizeof p);
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int r = n / 8, i = n % 8;
      const auto values = Formula::compute(DEEP ? Formula::deduplicated(p[2 * r + i / 4][i % 4], p[2 * r][0], p[i / 4][i % 4], p[0][0])
                                                : Formula::deduplicated(p[i][r], p[i][0], p[0][r], p[0][0]));
      if constexpr (DIVIDES && !EXACT) x[r][i] = quick_quotient(values.out1, values.out2);
      else x[r][i] = values.out0;
    }
    if (const int left = depth() - run * RUN; __builtin_expect(left < RUN, false)) {
#pragma unroll
      for (int n = 0; n < 32; ++n)
        if (n % 8 / 4 * 32 + n % 4 >= left - position(0)) x[n / 8][n % 8] = 0;
    }
  }

  __forceinline__ void put_plain(int tile, int run, PlainTile& packed) const {
    Share share;
    float x[4][8];
    load(share, tile, run), evaluate<true>(share, run, x);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      reinterpret_cast<float4&>(packed.values[8 * i + chunk()][first_line()]) = {x[0][i], x[1][i], x[2][i], x[3][i]};
  }

  // `meanwhile` is called once `x` has arrived, while the shuffles are on their way.
  template <class Meanwhile> static __forceinline__ void put_split(const float (&x)[4][8], PackedTile& packed, Meanwhile meanwhile) {
    constexpr int NEIGHBOUR = DEEP ? 1 : 4;  // the distance between lanes that share a line
    // Below this, once scaled, float16's denormals cost a value more than 2^-23 of itself.
    constexpr float LEAST_WHOLE = PLANES == 2 ? 0x1p-2f : 0x1p-14f;
    constexpr unsigned EIGHTH = 3 << 23;  // as a difference of bits
    // Beside wgmma each round of shuffles is slow, so there are two, of 16-bit upper bounds.
    unsigned own[2], tops[2], others[2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      own[n] = __byte_perm(upper_bound(x[2 * n]), upper_bound(x[2 * n + 1]), 0x7632);
      const auto across = [&](int lanes) { return __shfl_xor_sync(WARP, own[n], lanes * NEIGHBOUR); };
      tops[n] = __vmaxu2(__vmaxu2(own[n], across(1)), __vmaxu2(across(2), across(3)));
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) others[n] = __shfl_xor_sync(WARP, tops[n], 4 * NEIGHBOUR);
    meanwhile();
    float scale[4];
    const auto bound = [](const unsigned (&pairs)[2], int r) { return r % 2 ? pairs[r / 2] & 0xffff0000 : pairs[r / 2] << 16; };
    bool is_rare = false;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (r % 2 == 0) tops[r / 2] = __vmaxu2(tops[r / 2], others[r / 2]);
      scale[r] = scale_for(bound(tops, r));
      is_rare |= bound(own, r) + EIGHTH < bound(tops, r);
      float least = fabsf(x[r][0]);
#pragma unroll
      for (int i = 1; i < 8; ++i) least = fminf(least, fabsf(x[r][i]));
      is_rare |= least < scale[r] * LEAST_WHOLE;
    }
    unsigned lost = 0;  // a byte for each line
    bool peaked = false;
    if (__builtin_expect(__any_sync(WARP, is_rare), false)) {
      const unsigned sharers = DEEP ? 0xffu << (splitter() & 24) : 0x11111111u << splitter() % 4;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        // Half of the line's threads hold nothing within an eighth of its largest, and not only zeros.
        peaked |= __popc(__ballot_sync(WARP, bound(own, r) && bound(own, r) + EIGHTH < bound(tops, r)) & sharers) >= 4;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          if (const float size = fabsf(x[r][i]); size != 0 && size < scale[r] * LEAST_WHOLE) lost += 1 << 8 * r;
      }
      peaked = __any_sync(WARP, peaked);
      if (__any_sync(WARP, lost)) {
#pragma unroll
        for (int by = 1; by < 8; by *= 2) lost += __shfl_xor_sync(WARP, lost, by * NEIGHBOUR);
      }
    }
    if (chunk() == 0) {
      reinterpret_cast<float4&>(packed.scale[first_line()]) = {scale[0], scale[1], scale[2], scale[3]};
      const auto range = [&](int r) { return bound(tops, r) | peaked * PEAKED | lost >> 8 * r & LOST_MASK; };
      reinterpret_cast<uint4&>(packed.range[first_line()]) = {range(0), range(1), range(2), range(3)};
    }
    const unsigned at = stored_line(first_line()), column = chunk() ^ at % 8;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float inverse = __uint_as_float((254 << 23) - __float_as_uint(scale[r]));
      unsigned hi[4], lo[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float first = x[r][2 * i] * inverse, second = x[r][2 * i + 1] * inverse;
        const float2 kept = from_float16_pair(hi[i] = to_float16_pair(first, second));
        lo[i] = to_float16_pair(first - kept.x, second - kept.y);
      }
      packed.planes[0][at + 8 * r][column] = {hi[0], hi[1], hi[2], hi[3]};
      if (PLANES == 2) packed.planes[1][at + 8 * r][column] = {lo[0], lo[1], lo[2], lo[3]};
    }
  }
};
