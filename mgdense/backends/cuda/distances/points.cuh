// The two sides of a search, each a matrix in C order.
#pragma once
#include "operands.cuh"

enum Metric { EUCLIDEAN, COSINE, INNER };

template <int BYTES> struct Carrier { typedef uint4 Word; };
template <> struct Carrier<8> { typedef uint2 Word; };
template <> struct Carrier<4> { typedef unsigned Word; };
template <> struct Carrier<2> { typedef unsigned short Word; };

// Every row starts on a multiple of GRAIN elements, which make at most 16 bytes.
template <class T, int GRAIN> struct Points {
  typedef T Element;
  const T* data;
  i64 count, width;

  template <int N> struct Piece {
    static constexpr int STEP = GRAIN < N ? GRAIN : N;
    typedef typename Carrier<STEP * sizeof(T)>::Word Word;
    Word words[N / STEP];

    T operator[](int n) const {
      T values[N];
      memcpy(values, words, sizeof values);
      return values[n];
    }
  };

  // Zeros follow the row's end.
  template <int N> Piece<N> load(i64 row, int first) const {
    Piece<N> piece = {};
    const auto* words = reinterpret_cast<const typename Piece<N>::Word*>(data + row * width + first);
#pragma unroll
    for (int n = 0; n < N / piece.STEP; ++n)
      if (first + n * piece.STEP < int(width)) piece.words[n] = words[n];
    return piece;
  }
};

typedef Points<RowElement, ROW_GRAIN> Rows;
typedef Points<QueryElement, QUERY_GRAIN> Queries;

template <int LANES, class T> T sum_of_lanes(T value) {
#pragma unroll
  for (int by = LANES / 2; by; by /= 2) value += __shfl_xor_sync(WARP, value, by);
  return value;
}
