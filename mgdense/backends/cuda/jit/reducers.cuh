// Each reduction's state. mgdense/reducers.py keeps the same 8-byte words, and merges ours.
// A thread calls add for its elements and then seal, after which the state can be merged.
#pragma once
#include "math.cuh"

template <class Wide> struct Sum {
  Wide total = 0;
  void add(Wide x) { total = mg_add(total, x); }
  void seal() {}
  void merge(const Sum& other) { add(other.total); }
  Wide finish(double) const { return total; }
};

struct RealSum : Sum<double> {
  double finish(double count, int result) const {
    return result == 1 ? total / count : result ? sqrt(total) : total;
  }
};

template <class Wide> struct Dot : Sum<Wide> {
  void add(Wide x, Wide y) { this->total = fma(x, y, this->total); }
};

template <class Wide> struct Product {
  Wide total = 1;
  void add(Wide x) { total = mg_multiply(total, x); }
  void seal() {}
  void merge(const Product& other) { add(other.total); }
  Wide finish(double) const { return total; }
};

template <bool ALL> struct Truth {
  i64 word = ALL;
  void add(bool x) { word = ALL ? word & i64(x) : word | i64(x); }
  void seal() {}
  void merge(const Truth& other) { add(other.word); }
  bool finish(double) const { return word; }
};

// Blue's three sums: no square overflows or underflows in its own class.
struct ScaledNorm {
  static constexpr double TINY = 0x1p-511, HUGE_SIZE = 0x1p486, UP = 0x1p537, DOWN = 0x1p-538;
  double tiny = 0, ordinary = 0, huge = 0;

  void add(double x) {
    const double size = fabs(x);
    if (size > HUGE_SIZE) huge = fma(size * DOWN, size * DOWN, huge);
    else if (size < TINY) tiny = fma(size * UP, size * UP, tiny);
    else ordinary = fma(size, size, ordinary);
  }
  void seal() {}
  void merge(const ScaledNorm& other) {
    tiny += other.tiny, ordinary += other.ordinary, huge += other.huge;
  }
  double finish(double) const {
    if (huge > 0) return sqrt(huge + ordinary * DOWN * DOWN) / DOWN;
    return tiny > 0 ? hypot(sqrt(ordinary), sqrt(tiny) / UP) : sqrt(ordinary);
  }
};

template <class Wide, bool LARGEST, bool SKIP_NAN> struct Extreme {
  static Wide identity() {
    if constexpr (is_real<Wide>) return SKIP_NAN ? NOT_A_NUMBER : LARGEST ? -INF : INF;
    else return LARGEST ? -0x7fffffffffffffffLL - 1 : 0x7fffffffffffffffLL;
  }
  Wide best = identity();

  void add(Wide x) {
    if ((LARGEST ? x > best : x < best) || (SKIP_NAN ? best != best : x != x)) best = x;
  }
  void seal() {}
  void merge(const Extreme& other) { add(other.best); }
  Wide finish(double) const { return best; }
};

template <class Wide, bool LARGEST, bool SKIP_NAN> struct ArgExtreme {
  Wide best = 0;
  i64 position = -1;

  void add(Wide x, i64 at) {
    if ((LARGEST ? x < best : x > best) && position >= 0) return;  // as nearly all are
    if (SKIP_NAN && x != x) return;
    const bool tie = x == best || (x != x && best != best);
    const bool better = tie ? at < position : (LARGEST ? x > best : x < best) || x != x;
    if (better || position < 0) best = x, position = at;
  }
  void seal() {}
  void merge(const ArgExtreme& other) { if (other.position >= 0) add(other.best, other.position); }
  i64 finish(double) const { return position; }
};

// Sums are taken about the thread's first value, and the mean stays split into that shift and an
// offset, so a large mean costs no digits.
template <bool SKIP_NAN> struct Moments {
  double count = 0, shift = 0, offset = 0, squares = 0;

  void add(double x) {
    if (SKIP_NAN && x != x) return;
    if (count == 0) shift = x;
    const double gap = x - shift;
    count += 1, offset += gap, squares = fma(gap, gap, squares);
  }
  void seal() {
    if (count == 0) return;
    const double sum = offset;
    offset = sum / count;
    const bool overflowed = squares == INF && mg_isfinite(sum);
    if (!overflowed) squares = mg_maximum(squares - sum * offset, 0.0);
  }
  void merge(const Moments& other) {
    if (other.count == 0) return;
    if (count == 0) { *this = other; return; }
    const double share = other.count / (count + other.count);
    const double gap = (other.shift - shift) + (other.offset - offset);
    squares = squares + other.squares + gap * gap * count * share;
    offset += gap * share, count += other.count;
  }
  double finish(double ddof, int root) const {
    if (SKIP_NAN && count <= ddof) return NOT_A_NUMBER;
    const double variance = squares / mg_maximum(count - ddof, 0.0);
    return root ? sqrt(variance) : variance;
  }
};
