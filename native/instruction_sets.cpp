#include "instruction_sets.h"

#ifdef INFERRY_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#elif defined(INFERRY_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace inferry {

#ifdef INFERRY_X86
namespace {

struct Registers {
  uint32_t eax, ebx, ecx, edx;
};

Registers identify(int leaf, int subleaf = 0) {
#ifdef _MSC_VER
  int r[4];
  __cpuidex(r, leaf, subleaf);
  return {uint32_t(r[0]), uint32_t(r[1]), uint32_t(r[2]), uint32_t(r[3])};
#else
  Registers r;
  __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
  return r;
#endif
}

// The register files that the operating system saves on a context switch.
uint32_t saved_state() {
#ifdef _MSC_VER
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low, high;
  asm("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

template <class... Bits>
bool has(uint32_t flags, Bits... bits) {
  return ((flags >> bits & 1) && ...);
}

bool has_avx2() {
  constexpr int kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29, kAvx2 = 5;
  return identify(0).eax >= 7 && has(identify(1).ecx, kFma, kOsxsave, kAvx, kF16c) &&
         has(identify(7).ebx, kAvx2) && has(saved_state(), 1, 2);
}

[[maybe_unused]] bool has_avx512_vnni() {
  constexpr int kFoundation = 16, kDq = 17, kBw = 30, kVl = 31, kVnni = 11;
  return has_avx2() && has(identify(7).ebx, kFoundation, kDq, kBw, kVl) &&
         has(identify(7).ecx, kVnni) && has(saved_state(), 5, 6, 7);
}

[[maybe_unused]] bool has_avx_vnni() {
#ifdef INFERRY_AVXVNNI_AS_AVX512
  return has_avx512_vnni();
#else
  return has_avx2() && identify(7).eax >= 1 && has(identify(7, 1).eax, 4);
#endif
}

}  // namespace
#endif

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef INFERRY_X86
#ifdef INFERRY_AVX512
  if (has_avx512_vnni()) usable.push_back(&avx512::kKernels);
#endif
#ifdef INFERRY_AVXVNNI
  if (has_avx_vnni()) usable.push_back(&avxvnni::kKernels);
#endif
  if (has_avx2()) usable.push_back(&avx2::kKernels);
#elif defined(INFERRY_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon::kKernels);
#elif defined(INFERRY_NEON) && defined(__APPLE__)
  usable.push_back(&neon::kKernels);  // Every Mac with an Arm processor has it.
#endif
  usable.push_back(&portable::kKernels);
  return usable;
}

}  // namespace inferry
