// Sums that stay in vector registers, whatever the type of the values added to them.
#pragma once

#include "core/numbers.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tsg {

template <class S, int kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(S))]] = S;
};

// One lane is a plain scalar, because a compiler would keep a one-lane vector in memory.
template <class S>
struct VectorOf<S, 1> {
  using Type = S;
};

template <class T, class Vector>
void load_vector(const T* values, Vector& out) {
  if constexpr (std::is_same_v<Vector, Sum<T>>) {
    out = Vector(*values);
  } else if constexpr (std::is_same_v<T, Sum<T>>) {
    memcpy(&out, values, sizeof(Vector));
  } else {
    constexpr int kLanes = sizeof(Vector) / sizeof(float);
    float widened[kLanes];
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      widened[lane] = float(values[lane]);
    }
    memcpy(&out, widened, sizeof(Vector));
  }
}

#ifdef __x86_64__
// These conversions have dedicated instructions, which compilers do not generate from the loop
// above.
[[gnu::target("avx2")]] inline void load_vector(const BFloat16* values,
                                                VectorOf<float, 8>::Type& out) {
  const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
  out = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16));
}

[[gnu::target("avx2,f16c")]] inline void load_vector(const Float16* values,
                                                     VectorOf<float, 8>::Type& out) {
  out = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(values)));
}

// This needs F16C. It is not an overload of load_vector, because baseline code, which lacks F16C,
// also uses vectors of four lanes.
[[gnu::target("avx2,f16c")]] inline void load_four(const Float16* values,
                                                   VectorOf<float, 4>::Type& out) {
  out = _mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(values)));
}
#endif

template <class T, int kCount, int kVectorBytes>
class Registers {
 public:
  using S = Sum<T>;

  template <bool kWeighted>
  void add(const T* values, S gain) {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      Vector loaded;
      if constexpr (kVectorBytes > 16 && requires { load_four(values, loaded); }) {
        load_four(values + i * kLanes, loaded);
      } else {
        load_vector(values + i * kLanes, loaded);
      }
      if constexpr (kWeighted) {
        loaded *= gain;
      }
      sums_[i] += loaded;
    }
  }

  void store(S* out, S scale) const {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      const Vector scaled = sums_[i] * scale;
      memcpy(out + i * kLanes, &scaled, sizeof(Vector));
    }
  }

 private:
  static constexpr int kWidest = std::is_same_v<T, S> ? kVectorBytes : smaller(kVectorBytes, 32);
  static constexpr int kLanes = smaller<int>(kCount, kWidest / sizeof(S));
  static constexpr int kVectors = kCount / kLanes;
  using Vector = typename VectorOf<S, kLanes>::Type;

  Vector sums_[kVectors] = {};
};

}  // namespace tsg
