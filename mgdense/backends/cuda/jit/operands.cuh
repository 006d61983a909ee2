// How a kernel finds its operands.
#pragma once
#include "math.cuh"

constexpr int THREADS = 256;
constexpr int PACK = 4;
constexpr unsigned WARP = 0xffffffffu;

// One element of the index space. The compiler drops whichever coordinates nothing reads.
struct At { i64 flat, outer, inner; };

struct Space {
  i64 outer, inner;
  u64 reciprocal;  // (2^64 - 1) / inner, since a 64-bit division costs more than the load

  i64 size() const { return outer * inner; }
  At at(i64 row, i64 col) const { return {row * inner + col, row, col}; }

  // For tiles that overhang a space with under 2^31 rows and columns.
  At nearest(unsigned row, unsigned col) const { return at(min(row, unsigned(outer) - 1), min(col, unsigned(inner) - 1)); }

  template <bool WHOLE_PACKS> void nearest_pack(unsigned row, unsigned col, At (&pack)[PACK]) const {
    const i64 first = min(col, unsigned(inner) - PACK);
#pragma unroll
    for (int v = 0; v < PACK; ++v) pack[v] = WHOLE_PACKS ? at(min(row, unsigned(outer) - 1), first + v) : nearest(row, col + v);
  }

  At locate(i64 flat) const {
    const i64 row = __umul64hi(flat, reciprocal), col = flat - row * inner;
    return col < inner ? At{flat, row, col} : At{flat, row + 1, col - inner};
  }

  void locate_pack(i64 pack, At (&at)[PACK]) const {
    at[0] = locate(pack * PACK);
#pragma unroll
    for (int v = 1; v < PACK; ++v) {
      const At last = at[v - 1];
      const bool wraps = last.inner + 1 == inner;
      at[v] = {last.flat + 1, last.outer + wraps, wraps ? 0 : last.inner + 1};
    }
  }
};

enum Mode { FLAT, UNIT_INNER, INNER_ONLY, UNIT_INNER_ONLY, OUTER_ONLY, STRIDED };

template <Mode MODE> struct Strides {
  i64 outer, inner;

  i64 offset(At at) const {
    if constexpr (MODE == FLAT) return at.flat;
    else if constexpr (MODE == UNIT_INNER) return at.outer * outer + at.inner;
    else if constexpr (MODE == INNER_ONLY) return at.inner * inner;
    else if constexpr (MODE == UNIT_INNER_ONLY) return at.inner;
    else if constexpr (MODE == OUTER_ONLY) return at.outer * outer;
    else return at.outer * outer + at.inner * inner;
  }
};

template <class T> struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
  T item[PACK];
};

// ALIGNED says that every pack is contiguous and starts on a vector boundary. It changes how
// elements are loaded and never which thread gets them, so it cannot change a result's bits.
template <class T, Mode MODE, bool ALIGNED> struct Memory {
  static constexpr bool IS_ALIGNED = ALIGNED;
  T* data;
  Strides<MODE> strides;

  T* address(At at) const { return data + strides.offset(at); }
  void prefetch(At at) const { asm volatile("prefetch.global.L2 [%0];" ::"l"(address(at))); }
  T get(At at) const { return data[strides.offset(at)]; }
  void set(At at, T value) const { data[strides.offset(at)] = value; }

  Pack<T> get_pack(const At (&at)[PACK]) const {
    if constexpr (ALIGNED && sizeof(T) == 2) {  // as words, which can then stay whole in registers
      const uint2 words = *reinterpret_cast<const uint2*>(address(at[0]));
      Pack<T> pack;
      memcpy(&pack, &words, sizeof pack);
      return pack;
    } else if constexpr (ALIGNED) return *reinterpret_cast<const Pack<T>*>(address(at[0]));
    else return {{get(at[0]), get(at[1]), get(at[2]), get(at[3])}};
  }

  void set_pack(const At (&at)[PACK], const Pack<T>& pack) const {
    if constexpr (ALIGNED) *reinterpret_cast<Pack<T>*>(data + strides.offset(at[0])) = pack;
    else {
#pragma unroll
      for (int v = 0; v < PACK; ++v) set(at[v], pack.item[v]);
    }
  }
};

template <Mode MODE> struct Ramp {
  i64 first;
  Strides<MODE> strides;

  i64 get(At at) const { return first + strides.offset(at); }
  Pack<i64> get_pack(const At (&at)[PACK]) const {
    return {{get(at[0]), get(at[1]), get(at[2]), get(at[3])}};
  }
};

// A scalar that an earlier kernel left on the GPU.
template <class T> struct Indirect {
  const T* data;

  T get(At) const { return *data; }
  Pack<T> get_pack(const At (&)[PACK]) const { const T value = *data; return {{value, value, value, value}}; }
};

template <class T> struct alignas(8) Uniform {
  T value;

  T get(At) const { return value; }
  Pack<T> get_pack(const At (&)[PACK]) const { return {{value, value, value, value}}; }
};
