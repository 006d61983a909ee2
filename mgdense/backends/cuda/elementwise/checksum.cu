// Adds up a hash of each element's bits and position, with a sum for each warp. The sums wrap, so
// their total does not depend on the grid.
#include "operands.cuh"

struct Params {
  const void* block;
  i64 size;
  i64 itemsize;
  u64* sums;
};

template <typename Bits>
u64 hashes(const Params& p) {
  const Bits* elements = static_cast<const Bits*>(p.block);
  const i64 stride = i64(gridDim.x) * THREADS;
  u64 sum = 0;
#pragma unroll 8
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < p.size; i += stride)
    sum += mix(u64(i) * GOLDEN + elements[i]);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) checksum(const Params p) {
  u64 sum = p.itemsize == 8   ? hashes<u64>(p)
            : p.itemsize == 4 ? hashes<unsigned>(p)
            : p.itemsize == 2 ? hashes<unsigned short>(p)
                              : hashes<unsigned char>(p);
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) p.sums[(blockIdx.x * THREADS + threadIdx.x) / 32] = sum;
}
