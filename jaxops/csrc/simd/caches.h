// Hints to the caches: what to fetch early, and what to write past them.
#pragma once

#include "simd/lanes.h"

namespace jaxops {

JAXOPS_INLINE uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

// The processor's own prefetcher stops at the end of each page.
constexpr int kPrefetchBytes = 2048;

// Asks for the line `bytes` away from `pointer`, which need not exist.
JAXOPS_INLINE void prefetch_near(const void* pointer, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(address_of(pointer) + bytes));
  asm volatile("");  // or GCC takes the callers to have no effect, and drops them
}

// How many bytes away to prefetch, in a pass over rows `stride` apart that takes `at_once` of them
// together. It trails by two lines: at a stride of whole pages, it would evict those in use.
template <class T>
int64_t rows_ahead(int64_t width, int64_t stride, int64_t at_once) {
  const int64_t bytes = sizeof(T), blocks = (kPrefetchBytes - 1) / (at_once * width * bytes) + 1;
  return blocks * at_once * stride * bytes - (stride * bytes % 4096 ? 0 : 128);
}

constexpr uintptr_t kNeverStream = ~uintptr_t{0};

// What `store` takes for an output of `elements` in rows of `width`. An ordinary store first reads
// its cache line, and evicts another. That is a waste if the output is too large to stay cached.
template <class T>
uintptr_t store_policy(int64_t elements, int64_t width) {
  const bool streams = elements * sizeof(T) >= (8 << 20) && width * sizeof(T) % 64 == 0;
  return streams ? kVectorBytes - 1 : kNeverStream;
}

}  // namespace jaxops
