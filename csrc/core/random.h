// Counter-based random numbers, and the stochastic rounding to 16 bits that uses them.
#pragma once

#include "core/numbers.h"

namespace tsg {

// SplitMix64's step: consecutive inputs give unrelated outputs.
TSG_HOST_DEVICE inline uint64_t scramble(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Noise that depends on the seed and the element alone, and so not on threads or devices.
TSG_HOST_DEVICE inline uint32_t rounding_noise(uint64_t seed, uint64_t element) {
  uint32_t x = static_cast<uint32_t>(element) + static_cast<uint32_t>(seed);
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x ^= static_cast<uint32_t>((element ^ seed) >> 32);
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

// Rounds away from zero with a probability equal to the fraction that T cannot hold, so an
// update below half a unit still counts, on average.
template <class T>
TSG_HOST_DEVICE T round_stochastically(float value, uint32_t noise) {
  constexpr int kLostBits = 23 - T::kFractionBits;
  constexpr uint32_t kLostMask = (1U << kLostBits) - 1;
  // Adding T's smallest normal number gives T's subnormals the spacing of its lowest normal
  // numbers, so one bit mask rounds both. bfloat16 has float's exponent range, and does not need
  // this.
  constexpr bool kShortExponent = T::kMinExponent > -126;
  const auto smallest_normal = bits_as<float>(uint32_t{T::kMinExponent + 127} << 23);
  const auto raw = bits_as<uint32_t>(value);
  const auto size = bits_as<float>(raw & 0x7fffffffU);
  const float lift = kShortExponent && size < smallest_normal ? smallest_normal : 0.0F;
  const uint32_t lifted = (bits_as<uint32_t>(size + lift) + (noise & kLostMask)) & ~kLostMask;
  const uint32_t rounded = bits_as<uint32_t>(bits_as<float>(lifted) - lift) | (raw & 0x80000000U);
  return T(value != value ? value : bits_as<float>(rounded));
}

}  // namespace tsg
