// Run-time choice of the vector instructions. All paths give the same bits.
#pragma once

#include <cstdint>

namespace tsg {

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

// Returns the widest instruction set that the processor has, unless TORCH_SPARSEGRAD_ISA names
// another.
Isa active_isa();

// Each run_* function inlines all that `body` calls, and so compiles it for one instruction set.
// The body is copied so that the compiler knows that stores cannot change its captures.
template <class Body>
[[gnu::flatten, gnu::noinline]] void run_baseline(const Body& body) {
  const Body local = body;
  local.template operator()<16>();
}

#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::noinline,
  gnu::target("avx2,bmi,bmi2,popcnt,f16c,fma")]] void run_avx2(const Body& body) {
  const Body local = body;
  local.template operator()<32>();
}

template <class Body>
[[gnu::flatten, gnu::noinline,
  gnu::target("avx512f,avx512bw,avx512dq,avx512vl,bmi,bmi2,popcnt,f16c,fma")]] void
run_avx512(const Body& body) {
  const Body local = body;
  local.template operator()<64>();
}
#endif

// Calls `body.operator()<kVectorBytes>()`, compiled for the active instructions.
template <class Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  switch (active_isa()) {
    case Isa::kAvx512:
      return run_avx512(body);
    case Isa::kAvx2:
      return run_avx2(body);
    case Isa::kBaseline:
      break;
  }
#endif
  run_baseline(body);
}

}  // namespace tsg
