// Reduces a hash to its bin by multiplication. A division would take as long as hashing a short
// string.
#pragma once

#include "core/numbers.h"

namespace tsg {

// Computes hash % divisor. A divisor of 0 leaves the hash unchanged.
struct Modulus {
  uint64_t divisor;
  uint64_t inverse;

  explicit Modulus(uint64_t bins) : divisor(bins), inverse(bins == 0 ? 0 : UINT64_MAX / bins) {}

  TSG_HOST_DEVICE uint64_t operator()(uint64_t hash) const {
#ifdef __CUDA_ARCH__
    const uint64_t quotient = __umul64hi(hash, inverse);
#else
    const auto quotient = static_cast<uint64_t>(__uint128_t{hash} * inverse >> 64);
#endif
    const uint64_t rest = hash - quotient * divisor;  // the quotient is at most one short
    return smaller(rest, rest - divisor);
  }

  // Reduces `count` hashes in place. Most tables have a power of two of rows, which needs only a
  // mask.
  TSG_HOST_DEVICE void apply(uint64_t* hashes, int count) const {
    const Modulus own = *this;
    const uint64_t mask = divisor - 1;
    for (int i = 0; (own.divisor & mask) == 0 && i < count; ++i) {
      hashes[i] &= mask;
    }
    for (int i = 0; (own.divisor & mask) != 0 && i < count; ++i) {
      hashes[i] = own(hashes[i]);
    }
  }
};

}  // namespace tsg
