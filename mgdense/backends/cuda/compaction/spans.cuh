// Compaction gives each warp one consecutive span of elements, which it walks in chunks.
// A chunk's flags are 32 words: bit b of word w stands for its element 32 * w + b.
#pragma once
#include "formula.cuh"

constexpr int CHUNK = 32 * 32;

struct Spans {
  i64 length, stride;  // multiples of CHUNK, and equal unless the spans are a sample
  unsigned* flags;
  i64* counts;  // for each span; the scan turns them into offsets

  i64 index() const { return i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32; }
  i64 start() const { return index() * stride; }
  i64 stop(i64 size) const { return mg_minimum(start() + length, size); }
};
