// Computes the candidate pairs in float64. A thread block takes one query, and BLOCK pairs at a time.
#include "screening.cuh"

enum Goal { BEST, COUNT, ANY, LIST };

struct Params {
  Rows rows;
  Queries queries;
  const Frame* frame;
  Slab slab;
  Candidates candidates;
  QueryTerms* terms;
  i64 first_index;
  int* is_bad;  // set by a distance that is not finite
  // With BEST, each query's k so far, in order. With LIST, room for k pairs in all.
  i64 k;
  double* distances;
  i64* indices;
  // Pairs within a radius count if the sign of index - id is `side`, or that is 0.
  double radius;
  i64 side;
  const i64* ids;
  u64* counts;  // by query, or with LIST one
  i64* listed_ids;
};

struct Neighbor {
  double distance;
  i64 index;

  bool operator<(const Neighbor& other) const { return distance < other.distance || (distance == other.distance && index < other.index); }
};

template <class Index, class At> Index count_before(Neighbor own, Index length, At at) {
  Index before = 0;
  while (length)
    if (const Index half = length / 2; at(before + half) < own) before += half + 1, length -= half + 1;
    else length = half;
  return before;
}

// Each thread may add one neighbour. Their order is total, so timing cannot change the result.
inline void merge_into(double* distances, i64* indices, i64 k, Neighbor own, bool has_one) {
  __shared__ Neighbor arrivals[BLOCK];
  __shared__ int arrived;
  const auto at = [&](i64 n) { return Neighbor{distances[n], indices[n]}; };
  has_one = has_one && own < at(k - 1);
  if (!threadIdx.x) arrived = 0;
  const int count = __syncthreads_count(has_one);
  if (!count) return;
  if (has_one) arrivals[atomicAdd(&arrived, 1)] = own;
  __syncthreads();
  int rank = 0;
  for (int n = 0; has_one && n < count; ++n) rank += arrivals[n] < own;
  __syncthreads();
  if (has_one) arrivals[rank] = own;
  __syncthreads();
  const i64 place = has_one ? rank + count_before(own, k, at) : k;
  for (i64 stop = k; stop > 0; stop -= BLOCK) {  // from the end, since they move that way
    const i64 from = stop - 1 - threadIdx.x;
    const Neighbor moving = at(max(from, 0ll));
    const int by = from < 0 ? 0 : count_before(moving, count, [&](int n) { return arrivals[n]; });
    if (!__syncthreads_or(by)) break;
    if (by && from + by < k) distances[from + by] = moving.distance, indices[from + by] = moving.index;
  }
  if (place < k) distances[place] = own.distance, indices[place] = own.index;
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(BLOCK) decide(const Params p) {
  __shared__ i64 queue[BLOCK];
  __shared__ double computed[BLOCK];
  __shared__ int queued;
  const i64 query = blockIdx.x, id = GOAL == BEST ? 0 : p.ids[query];
  i64 within = 0;
  if (GOAL == ANY && p.counts[query]) return;
  const auto compute_queued = [&](int count) {
    for (int first = 0; first < count; first += BLOCK / TEAM) {
      const int n = first + threadIdx.x / TEAM;
      const double distance = exact_distance(p.queries, query, p.rows, n < count ? queue[n] : -1);
      if (threadIdx.x % TEAM == 0) computed[n] = distance;
    }
    __syncthreads();
    const bool has_one = threadIdx.x < count;
    const Neighbor own = has_one ? Neighbor{computed[threadIdx.x], p.first_index + queue[threadIdx.x]} : Neighbor{};
    if (!(fabs(own.distance) < INF)) *p.is_bad = 1;
    if (!threadIdx.x) queued = 0;
    if constexpr (GOAL == BEST) merge_into(p.distances + query * p.k, p.indices + query * p.k, p.k, own, has_one);
    else {
      const bool is_within = has_one && own.distance <= p.radius;
      within += __syncthreads_count(is_within);
      if (GOAL == LIST && is_within)
        if (const u64 slot = atomicAdd(p.counts, 1ull); slot < p.k) p.distances[slot] = own.distance, p.indices[slot] = own.index, p.listed_ids[slot] = id;
    }
  };
  const auto load = [&](i64 tile) { return tile < p.slab.tiles ? p.candidates.at(tile, query) : uint4{}; };
  if (!threadIdx.x) queued = 0;
  uint4 next[2] = {load(threadIdx.x), load(threadIdx.x + BLOCK)};
  for (i64 start = 0; start < p.slab.tiles && !(GOAL == ANY && within); start += BLOCK) {
    u64 low = u64(next[0].y) << 32 | next[0].x, high = u64(next[0].w) << 32 | next[0].z;
    next[0] = next[1], next[1] = load(start + 2 * BLOCK + threadIdx.x);
    while (__syncthreads_or(low || high) && !(GOAL == ANY && within)) {
      const i64 first = low || high ? p.slab.first_row(start + threadIdx.x) : 0;
      bool is_full = false;
      while ((low || high) && !is_full) {
        const i64 row = first + (low ? __ffsll(low) - 1 : 63 + __ffsll(high));
        if (row < p.rows.count && (GOAL == BEST || !p.side || (p.first_index + row - id) * p.side > 0)) {
          const int slot = atomicAdd(&queued, 1);
          if ((is_full = slot >= BLOCK)) break;
          queue[slot] = row;
        }
        if (low) low &= low - 1;
        else high &= high - 1;
      }
      if (__syncthreads_or(is_full)) compute_queued(BLOCK);
    }
  }
  __syncthreads();
  if (const int count = queued) compute_queued(count);
  if (threadIdx.x) return;
  QueryTerms& terms = p.terms[query];
  if (GOAL == BEST) terms.threshold = terms.threshold_for(p.distances[query * p.k + p.k - 1], *p.frame, p.rows.width);
  if (GOAL == COUNT || GOAL == ANY) p.counts[query] += within;
  if (GOAL == ANY && within) terms.threshold = -INF;
}
