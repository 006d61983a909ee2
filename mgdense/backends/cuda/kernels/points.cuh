// The two sides of a search, each a matrix in C order, and the float64 distance between their rows.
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

constexpr int TEAM = 8;

// Each TEAM of a warp takes one pair, or none if its row is negative. The order of the additions is
// that of `backends/cpu/distances.py`, so equal rows tie, and both back ends give the same bits.
inline double exact_distance(const Queries& queries, i64 query, const Rows& rows, i64 row) {
  double sums[3][PACK] = {};
  const int width = row < 0 ? 0 : rows.width;
#pragma unroll 4
  for (int first = threadIdx.x % TEAM * PACK; first < width; first += TEAM * PACK) {
    const auto ours = queries.load<PACK>(query, first);
    const auto theirs = rows.load<PACK>(row, first);
#pragma unroll
    for (int n = 0; n < PACK; ++n) {
      const double q = ours[n], x = theirs[n];
      sums[0][n] += METRIC == EUCLIDEAN ? (x - q) * (x - q) : x * q;
      sums[1][n] += q * q, sums[2][n] += x * x;
    }
  }
  const auto total = [](const double (&x)[PACK]) { return sum_of_lanes<TEAM>((x[0] + x[1]) + (x[2] + x[3])); };
  const double sum = total(sums[0]);
  if constexpr (METRIC == EUCLIDEAN) return sqrt(sum);
  else if constexpr (METRIC == INNER) return 0 - sum;
  else {
    const double a = total(sums[1]), b = total(sums[2]), both = a * b;
    if (!(a < INF && b < INF)) return NOT_A_NUMBER;
    if (!a || !b) return 1;
    // One root makes equal rows exactly 0 apart.
    return fmin(fmax(1 - sum / (both > 1e-300 && both < INF ? sqrt(both) : sqrt(a) * sqrt(b)), 0.0), 2.0);
  }
}
