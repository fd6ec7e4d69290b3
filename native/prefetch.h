// Hints to the caches.
#pragma once

#include <cstdint>

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#endif

namespace inferry {

// Asks for a line in the second-level cache, or the first. The address need not be valid.
// GCC takes a function that only prefetches for one that does nothing, unless it is inlined first.
template <int Level = 2>
#ifdef __GNUC__
__attribute__((always_inline))
#endif
static inline void prefetch(uintptr_t address) {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
#elif defined(_M_X64)
  _mm_prefetch(reinterpret_cast<const char*>(address), Level == 1 ? _MM_HINT_T0 : _MM_HINT_T1);
#endif
}

}  // namespace inferry
