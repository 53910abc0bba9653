// The value types, and the type in which each is summed.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define TSG_HOST_DEVICE __host__ __device__
#else
#define TSG_HOST_DEVICE
#endif

namespace tsg {

template <class To, class From>
TSG_HOST_DEVICE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Unlike std::min and std::max these run on a GPU and return values, which keeps loops vectorised.
template <class T>
TSG_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TSG_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

TSG_HOST_DEVICE constexpr int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// Returns the number of bits needed to represent `value`.
constexpr int bit_length(uint64_t value) {
  return static_cast<int>(std::bit_width(value));
}

TSG_HOST_DEVICE inline int count_ones(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// a / b, for a >= 0 and b > 0. A shift is far quicker, and shard counts are often powers of two.
TSG_HOST_DEVICE inline int64_t quotient(int64_t a, int64_t b) {
#ifndef __CUDA_ARCH__
  if ((b & (b - 1)) == 0) {
    return a >> __builtin_ctzll(b);
  }
#endif
  return a / b;
}

// The 16-bit conversions have no branches, so that loops around them vectorise.
struct BFloat16 {
  static constexpr int kFractionBits = 7;
  static constexpr int kMinExponent = -126;
  uint16_t bits;

  BFloat16() = default;
  TSG_HOST_DEVICE explicit BFloat16(float value) {
    const auto raw = bits_as<uint32_t>(value);
    const uint32_t nearest_even = (raw + 0x7fffU + ((raw >> 16) & 1U)) >> 16;
    bits = static_cast<uint16_t>(value != value ? 0x7fc0U : nearest_even);
  }
  TSG_HOST_DEVICE explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  static constexpr int kFractionBits = 10;
  static constexpr int kMinExponent = -14;
  uint16_t bits;

  Float16() = default;
  TSG_HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const auto raw = bits_as<uint32_t>(value);
    const uint32_t size = raw & 0x7fffffffU;
    const uint32_t normal = (size - kBiasGap + 0xfffU + ((size >> 13) & 1U)) >> 13;
    // Floats near 0.5 are spaced as half's subnormals are, so the addition does the rounding.
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(size) + 0.5F) - 0x3f000000U;
    const uint32_t finite = size < 0x38800000U ? subnormal : smaller(normal, 0x7c00U);
    bits = static_cast<uint16_t>((size > 0x7f800000U ? 0x7e00U : finite) | ((raw >> 16) & 0x8000U));
#endif
  }
  TSG_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t size = bits & 0x7fffU;
    const uint32_t normal = (size << 13) + (size >= 0x7c00U ? 2 * kBiasGap : kBiasGap);
    const auto subnormal = bits_as<uint32_t>(static_cast<float>(int32_t(size)) * 0x1p-24F);
    return bits_as<float>((size < 0x400U ? subnormal : normal) | ((bits & 0x8000U) << 16));
#endif
  }

 private:
  static constexpr uint32_t kBiasGap = (127U - 15U) << 23;
};

// The type in which values of type T are summed.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// kInt8Rows and kInt4Rows are the quantised rows of core/quantized.h.
enum class DType : uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8Rows,
  kInt4Rows,
  kOther
};

constexpr DType sum_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

constexpr int64_t sum_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : 4;
}

// Calls `body.operator()<T>()` with the type that `dtype` names.
template <class Body>
decltype(auto) with_float_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat64:
      return body.template operator()<double>();
    case DType::kFloat16:
      return body.template operator()<Float16>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    default:
      break;
  }
  throw std::logic_error("a kernel was given values that are not floating point");
}

template <class Body>
decltype(auto) with_sum_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) {
    return body.template operator()<double>();
  }
  return body.template operator()<float>();
}

// Calls `body.operator()<Word>()` with the unsigned type of `bytes` bytes. This serves kernels that
// only move values.
template <class Body>
decltype(auto) with_word_type(int64_t bytes, const Body& body) {
  switch (bytes) {
    case 1:
      return body.template operator()<uint8_t>();
    case 2:
      return body.template operator()<uint16_t>();
    case 4:
      return body.template operator()<uint32_t>();
    case 8:
      return body.template operator()<uint64_t>();
    default:
      throw std::logic_error("a kernel was given values of an unsupported size");
  }
}

}  // namespace tsg
