// The float64 distance of a pair of rows. Each TEAM of a warp takes one pair, or none if its row is
// negative. `backends/cpu/exact_distances.py` explains the steps, and takes them in the same order, so
// equal rows tie, and both back ends give the same bits.
#pragma once
#include "points.cuh"

constexpr int TEAM = 8;
constexpr double LEAST_SUM = 0x1p-900, RESCALE = 0x1p600, SMALL_ANGLE = 0x1p-10;

struct RowPair {
  const Queries& queries;
  const Rows& rows;
  i64 query, row;

  RowPair only_if(bool is_wanted) const { return {queries, rows, query, is_wanted ? row : -1}; }

  // `visit` gets this thread's share of the columns: a pack's first, the place in it, and the two values.
  template <int UNROLL, class Visit> __forceinline__ void each(Visit visit) const {
    const int width = row < 0 ? 0 : rows.width;
#pragma unroll UNROLL
    for (int first = threadIdx.x % TEAM * PACK; first < width; first += TEAM * PACK) {
      const auto ours = queries.load<PACK>(query, first);
      const auto theirs = rows.load<PACK>(row, first);
#pragma unroll
      for (int n = 0; n < PACK; ++n) visit(first, n, double(ours[n]), double(theirs[n]));
    }
  }
};

inline double team_total(const double (&x)[PACK]) { return sum_of_lanes<TEAM>((x[0] + x[1]) + (x[2] + x[3])); }

template <int UNROLL> __forceinline__ double squared_differences(const RowPair& pair, double scale) {
  double sums[PACK] = {};
  pair.each<UNROLL>([&](int, int n, double q, double x) { sums[n] += ((x - q) * scale) * ((x - q) * scale); });
  return team_total(sums);
}

__forceinline__ double euclidean_distance(const RowPair& pair) {
  const double sum = squared_differences<4>(pair, 1);
  if constexpr (sizeof(RowElement) == 8 || sizeof(QueryElement) == 8) {
    const bool again = pair.row >= 0 && (sum < LEAST_SUM || sum == INF);
    if (__any_sync(WARP, again)) {
      const double scale = sum < 1 ? RESCALE : 1 / RESCALE, scaled = squared_differences<1>(pair.only_if(again), scale);
      if (again) return sqrt(scaled) / scale;
    }
  }
  return sqrt(sum);
}

__forceinline__ double squared_sine(const RowPair& pair, double ours, double theirs, double lengths) {
  double most = 0, q_p = 0, x_p = 0;
  int pivot = 0;
  pair.each<1>([&](int first, int n, double q, double x) {
    if (q * x > most) most = q * x, pivot = first + n, q_p = q, x_p = x;
  });
#pragma unroll
  for (int by = TEAM / 2; by; by /= 2) {
    const int other = __shfl_xor_sync(WARP, pivot, by);
    const double q = __shfl_xor_sync(WARP, q_p, by), x = __shfl_xor_sync(WARP, x_p, by);
    if (q * x > most || (q * x == most && other < pivot)) most = q * x, pivot = other, q_p = q, x_p = x;
  }
  double sums[3][PACK] = {};
  const double factor = 1 / lengths;
  pair.each<1>([&](int, int n, double q, double x) {
    const double plus = q_p * x, minus = x_p * q, r = ((plus - minus) + (fma(q_p, x, -plus) - fma(x_p, q, -minus))) * factor;
    sums[0][n] += r * r, sums[1][n] += r * q, sums[2][n] += r * x;
  });
  const double squares = team_total(sums[0]), along_q = team_total(sums[1]), along_x = team_total(sums[2]);
  const double across = (squares - along_q * along_q / ours) + (squares - along_x * along_x / theirs);
  return fmax(across, 0.0) / (q_p * q_p / ours + x_p * x_p / theirs);
}

__forceinline__ double exact_distance(const Queries& queries, i64 query, const Rows& rows, i64 row) {
  const RowPair pair = {queries, rows, query, row};
  if constexpr (METRIC == EUCLIDEAN) return euclidean_distance(pair);
  else {
    double sums[3][PACK] = {};
    pair.each<4>([&](int, int n, double q, double x) { sums[0][n] += x * q, sums[1][n] += q * q, sums[2][n] += x * x; });
    const double sum = team_total(sums[0]);
    if constexpr (METRIC == INNER) return 0 - sum;
    else {
      const double ours = team_total(sums[1]), theirs = team_total(sums[2]), both = ours * theirs;
      const double lengths = both > 1e-300 && both < INF ? sqrt(both) : sqrt(ours) * sqrt(theirs);
      const double cosine = ours && theirs ? sum / lengths : 0, distance = fmin(fmax(1 - cosine, 0.0), 2.0);
      const bool is_finite = ours < INF && theirs < INF, is_close = is_finite && distance < SMALL_ANGLE;
      if (__any_sync(WARP, is_close)) {
        const double sine = squared_sine(pair.only_if(is_close), ours, theirs, lengths);
        if (is_close) return sine / (1 + cosine);
      }
      return is_finite ? distance : NOT_A_NUMBER;
    }
  }
}

// Of the threads in `waiting`, the first of this one's team, whose pair the team takes next.
inline int next_served(unsigned waiting) {
  const int team = threadIdx.x % 32 / TEAM * TEAM;
  return team + max(__ffs(waiting >> team & 0xff) - 1, 0);
}
