// Rows as float16, and the bound on what that costs, which docs/internals.md derives.
#pragma once
#include "formula.cuh"
#include "mma.cuh"
#include "exact_distance.cuh"

constexpr int TILE = 128, RUN = 64, CHUNK = 8;
constexpr float EPSILON = 0x1p-12f;
enum Side { ROWS, QUERIES };

// A row x becomes u = scale * x - centre. Each side's centre follows, padded to whole runs.
struct Frame {
  double scales[2], lengths[2], product;  // the centres' norms, and their dot product
  double padded_width, spare[2];

  const Wide* centre(int side) const { return reinterpret_cast<const Wide*>(this + 1) + side * i64(padded_width); }
};

// Relative errors of a sum in float32, of one on the tensor cores, and of one in float64.
inline float float32_error(i64 width) { return (width / 4 + 16) * 0x1p-24f; }
inline float tensor_error(i64 width) { return width < 1 << 20 ? (width + RUN) * 0x1p-22f : float(INF); }
inline double float64_error(i64 width) { return (width + 16) * 0x1p-50; }

// A pair's score is the row's offset less u · v. The radius is infinite if nothing is known.
struct Terms { float offset, radius; };

// A pair is a candidate unless its score, less margin * radius, exceeds the threshold.
struct alignas(16) QueryTerms {
  float margin, threshold;
  Terms own;

  // What rounding may do to any float64 distance of this query, as a score.
  double slack(const Frame& frame, i64 width) const {
    const double r = own.radius, scales = frame.scales[ROWS] * frame.scales[QUERIES];
    const double size = METRIC == EUCLIDEAN ? r * r : frame.lengths[ROWS] * (r + frame.lengths[QUERIES]) + (METRIC == COSINE) * scales;
    return float64_error(width) * size;
  }

  // For the rows within `distance`.
  float threshold_for(double distance, const Frame& frame, i64 width) const {
    if (!(own.radius < INF)) return INF;
    const double r = own.radius, scales = frame.scales[ROWS] * frame.scales[QUERIES], error = float32_error(width);
    const double score = METRIC == EUCLIDEAN ? scales * distance * distance / 2 : scales * (distance - (METRIC == COSINE)) + frame.product;
    const double most = score - own.offset + error * r * (METRIC == EUCLIDEAN ? r : frame.lengths[ROWS]) + slack(frame, width);
    return most > -0x1p127 ? most + 4 * error * fabs(most) : -0x1p126;
  }
};

struct PackedTile { uint4 lines[TILE][RUN / CHUNK]; };

// Rows are stored in an order that leaves each thread of a product 32 neighbouring ones.
inline int line_of_row(int row) { return (row & 30) * 4 + row / 32 * 2 + row % 2; }
struct TileTerms {
  Pack<float> offsets[8][4], radii[8][4];  // by pack, and by thread of a quad

  void put(int row, Terms terms) { offsets[row / 4 % 8][row / 32].item[row % 4] = terms.offset, radii[row / 4 % 8][row / 32].item[row % 4] = terms.radius; }
};

// Some of a matrix's tiles. A stride takes them from all over it, so that the first make a sample.
struct Slab {
  i64 first, tiles, stride, all;

  i64 first_row(i64 tile) const { return (first + tile) * stride % all * TILE; }
};

// A bit for each candidate pair, by tile of rows and by query.
struct Candidates {
  uint4* bits;
  i64 queries;

  uint4& at(i64 tile, i64 query) const { return bits[tile * queries + query]; }
};

// A warp takes 16 rows from `first`: each quad takes one of either eight, and each thread every fourth
// chunk. `use` gets a chunk's number, and the two rows' float16 values in it.
template <Side SIDE, class Matrix, class Use>
__forceinline__ void screen_rows(const Matrix& matrix, i64 first, const Frame& frame, int chunks, Terms (&terms)[2], Use use) {
  constexpr int BATCH = 8 / sizeof(typename Matrix::Element);
  const int lane = threadIdx.x % 32;
  const Wide *centre = frame.centre(SIDE), *other = frame.centre(1 - SIDE);
  i64 rows[2];
  Wide factors[2];
  float squares[2] = {}, residuals[2] = {}, along[2] = {};
#pragma unroll
  for (int h = 0; h < 2; ++h) rows[h] = min(first + 8 * h + lane / 4, matrix.count - 1), factors[h] = frame.scales[SIDE];
  if constexpr (METRIC == COSINE) {
    double sums[2] = {};
#pragma unroll 2
    for (int chunk = lane % 4; chunk < chunks; chunk += 4)
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto x = matrix.template load<CHUNK>(rows[h], chunk * CHUNK);
#pragma unroll
        for (int n = 0; n < CHUNK; ++n) sums[h] = fma(double(x[n]), double(x[n]), sums[h]);
      }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const double sum = sum_of_lanes<4>(sums[h]);
      factors[h] *= !sum ? 0 : sum > 1e-250 && sum < 1e250 ? 1 / sqrt(sum) : NOT_A_NUMBER;
    }
  }
  for (int start = 0; start < chunks; start += 4 * BATCH) {
    typename Matrix::template Piece<CHUNK> x[BATCH][2];
#pragma unroll
    for (int n = 0; n < 2 * BATCH; ++n) x[n / 2][n % 2] = matrix.template load<CHUNK>(rows[n % 2], (start + n / 2 * 4 + lane % 4) * CHUNK);
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      if (start + 4 * b >= chunks) break;
      const int chunk = start + 4 * b + lane % 4;
      unsigned pairs[2][CHUNK / 2];
#pragma unroll
      for (int pack = 0; pack < 2; ++pack) {
        const auto own = reinterpret_cast<const Pack<Wide>*>(centre)[2 * chunk + pack], theirs = reinterpret_cast<const Pack<Wide>*>(other)[2 * chunk + pack];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          float u[PACK];
#pragma unroll
          for (int n = 0; n < PACK; ++n) {
            u[n] = fma(Wide(x[b][h][pack * PACK + n]), factors[h], -own.item[n]);
            squares[h] = fmaf(u[n], u[n], squares[h]), along[h] = fmaf(u[n], float(theirs.item[n]), along[h]);
          }
#pragma unroll
          for (int n = 0; n < PACK; n += 2) {
            const auto finite = [](float value) { return fminf(fmaxf(value, -65504.0f), 65504.0f); };
            const float2 kept = from_float16_pair(pairs[h][2 * pack + n / 2] = to_float16_pair(finite(u[n]), finite(u[n + 1])));
            const float lost[] = {u[n] - kept.x, u[n + 1] - kept.y};
            residuals[h] = fmaf(lost[0], lost[0], fmaf(lost[1], lost[1], residuals[h]));
          }
        }
      }
      use(chunk, pairs);
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float square = sum_of_lanes<4>(squares[h]), residual = sum_of_lanes<4>(residuals[h]);
    const float offset = METRIC == EUCLIDEAN ? square / 2 : -sum_of_lanes<4>(along[h]);
    const float radius = sqrtf(fmaxf(fmaxf(square, residual / (EPSILON * EPSILON)), EPSILON * EPSILON)) * (1 + 2 * float32_error(matrix.width));
    if (first + 8 * h + lane / 4 >= matrix.count) terms[h] = {float(INF), 0};
    else terms[h] = square < 0x1p100f && fabsf(offset) < 0x1p100f ? Terms{offset, radius} : Terms{0, float(INF)};
  }
}

// The sign is clear for a candidate, and so is that of a NaN, which the hardware makes positive.
inline unsigned verdict(float product, Terms row, float margin, float threshold) {
  return __float_as_uint(fmaf(margin, row.radius, product - row.offset) + threshold);
}
