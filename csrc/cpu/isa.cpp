#include "cpu/isa.h"

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.h"

namespace tsg {
namespace {

constexpr std::array<std::string_view, 3> kNames = {"baseline", "avx2", "avx512"};

Isa widest_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
      __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

Isa choose_isa() {
  const Isa widest = widest_isa();
  const char* wanted = std::getenv("TORCH_SPARSEGRAD_ISA");
  if (wanted == nullptr || *wanted == '\0') {
    return widest;
  }
  const auto widest_index = static_cast<size_t>(widest);
  for (size_t i = 0; i <= widest_index; ++i) {
    if (kNames[i] == wanted) {
      return static_cast<Isa>(i);
    }
  }
  fail("TORCH_SPARSEGRAD_ISA is '", wanted, "', but must be baseline, avx2 or avx512, and this ",
       "processor goes up to ", kNames[widest_index]);
}

}  // namespace

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace tsg
