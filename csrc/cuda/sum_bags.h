// The inner loop of pooling. A thread owns kPack neighbouring columns of one bag and adds the
// bag's rows in order, so no sum needs an atomic, and a warp's loads are wide and contiguous.
#pragma once

#include <initializer_list>

#include "core/quantized.h"
#include "cuda/launch.h"
#include "lookup/pool.h"

// Unrolling a loop that is rare, or already has several rows in flight, only takes more registers.
#ifdef __CUDA_ARCH__
#define TSG_KEEP_ROLLED _Pragma("unroll 1")
#else
#define TSG_KEEP_ROLLED
#endif

namespace tsg {

inline constexpr int kWidePack = 4;

// A bag with more later chunks than this has them added up by whole blocks first.
inline constexpr int64_t kMaxSerialChunks = 32;

template <class T, int kPack>
struct alignas(sizeof(T) * kPack < 16 ? sizeof(T) * kPack : 16) Pack {
  T values[kPack];
};

template <class T, int kPack>
__device__ Pack<T, kPack>& pack_at(const Matrix& matrix, int64_t row, int64_t pack) {
  return *reinterpret_cast<Pack<T, kPack>*>(&matrix.at<T>(row, pack * kPack));
}

// What a thread holds of a source's row: its own values, or the floats that its codes stand for.
template <class T, int kPack>
using Loaded = Pack<std::conditional_t<kIsQuantized<T>, float, T>, kPack>;

// Loads kWidePack columns, and decodes them if they are quantised. The row must be aligned for
// that.
template <class T>
__device__ Loaded<T, kWidePack> load_wide_pack(const uint8_t* row, int64_t pack) {
  if constexpr (!kIsQuantized<T>) {
    return reinterpret_cast<const Pack<T, kWidePack>*>(row)[pack];
  } else {
    using Codes = std::conditional_t<T::kBits == 8, uint32_t, uint16_t>;
    const auto head = *reinterpret_cast<const Pack<Float16, 2>*>(row);
    const uint32_t codes = reinterpret_cast<const Codes*>(row + T::kHeadBytes)[pack];
    Loaded<T, kWidePack> loaded;
    for (int c = 0; c < kWidePack; ++c) {
      const auto code = static_cast<float>(codes >> c * T::kBits & T::kLargestCode);
      loaded.values[c] = code * float(head.values[0]) + float(head.values[1]);
    }
    return loaded;
  }
}

template <class T>
__host__ __device__ int64_t bytes_between_rows(const Matrix& source) {
  return source.row_stride * (kIsQuantized<T> ? 1 : int64_t{sizeof(T)});
}

template <class T, int kPack>
__device__ Loaded<T, kPack> load_pack(const Matrix& source, int64_t row, int64_t pack) {
  if constexpr (kPack == kWidePack) {
    const auto* bytes = static_cast<const uint8_t*>(source.data);
    return load_wide_pack<T>(bytes + row * bytes_between_rows<T>(source), pack);
  } else if constexpr (kIsQuantized<T>) {
    const T codes{source.row<uint8_t>(row)};
    return {static_cast<float>(codes.code(pack)) * codes.scale() + codes.bias()};
  } else {
    return pack_at<T, kPack>(source, row, pack);
  }
}

// Calls `body.operator()<kPack>()` with the widest pack that all the matrices are aligned for.
template <class Body>
void with_pack(std::initializer_list<Matrix> matrices, const Body& body) {
  for (const Matrix& matrix : matrices) {
    const int64_t alignment = smaller<int64_t>(16, kWidePack * matrix.element_bytes);
    if (matrix.column_stride != 1 || matrix.width % kWidePack != 0 ||
        matrix.row_stride % kWidePack != 0 ||
        reinterpret_cast<uintptr_t>(matrix.data) % alignment != 0) {
      return body.template operator()<1>();
    }
  }
  body.template operator()<kWidePack>();
}

__device__ inline int64_t count_later_chunks(int64_t length, int64_t chunk_size) {
  return length <= chunk_size ? 0 : (length - 1) / chunk_size;
}

template <class T, int kPack>
struct BagSummer {
  using S = Sum<T>;
  using Sums = Pack<S, kPack>;
  static constexpr int kInFlight = 4;  // rows are loaded together, so that their latencies overlap

  Matrix source;
  Bags bags;
  int64_t chunk_size;
  S* partial_sums;
  bool is_common;  // whether `sum_common_entries` can take these bags

  explicit BagSummer(const Pooling& pooling)
      : source(pooling.source),
        bags(pooling.bags),
        chunk_size(pooling.chunk_size),
        partial_sums(static_cast<S*>(pooling.partial_sums.get())),
        is_common(bags.ids.present() && !bags.ids.is_int64 && bags.weights == nullptr &&
                  uint64_t(bytes_between_rows<T>(source)) <= UINT32_MAX &&
                  chunk_size < INT32_MAX / 2) {}

  __device__ Sums& partial(int64_t window, int64_t pack) const {
    return *reinterpret_cast<Sums*>(partial_sums + window * source.width + pack * kPack);
  }

  // The fast path, for 32-bit ids without weights, in aligned rows. The loop keeps its operands in
  // registers, and branches only on the ids. Its result has the same bits as the general loop's.
  __device__ Sums sum_common_entries(int64_t begin, int count, int64_t pack) const {
    const int32_t* next_ids = static_cast<const int32_t*>(bags.ids.data) + begin;
    const auto* first_row = static_cast<const uint8_t*>(source.data);
    const auto stride = static_cast<uint32_t>(bytes_between_rows<T>(source));
    const auto padding = static_cast<int32_t>(bags.padding_id <= INT32_MAX ? bags.padding_id : -1);
    Sums sums = {};
    TSG_KEEP_ROLLED
    for (; count > 0; count -= kInFlight, next_ids += kInFlight) {
      int32_t ids[kInFlight];
      Loaded<T, kPack> rows[kInFlight] = {};
      for (int i = 0; i < kInFlight; ++i) {
        ids[i] = i < count ? next_ids[i] : -1;
      }
      for (int i = 0; i < kInFlight; ++i) {
        if (ids[i] >= 0 && ids[i] != padding) {
          rows[i] = load_wide_pack<T>(first_row + uint64_t{uint32_t(ids[i])} * stride, pack);
        }
      }
      for (int i = 0; i < kInFlight; ++i) {
        for (int c = 0; c < kPack; ++c) {
          sums.values[c] += S(rows[i].values[c]);
        }
      }
    }
    return sums;
  }

  // Sums one pack of the rows of the entries [begin, end), which span at most one chunk.
  __device__ Sums sum_entries(int64_t begin, int64_t end, int64_t pack) const {
    if constexpr (kPack == kWidePack && !std::is_same_v<T, double>) {
      if (is_common) {
        return sum_common_entries(begin, static_cast<int>(end - begin), pack);
      }
    }
    Sums sums = {};
    for (int64_t first = begin; first < end; first += kInFlight) {
      int64_t ids[kInFlight];
      S gains[kInFlight];
      Loaded<T, kPack> rows[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        ids[i] = first + i < end ? bags.ids.or_position(first + i) : bags.padding_id;
      }
      for (int i = 0; i < kInFlight; ++i) {
        const bool counts = !bags.skips(ids[i]);
        rows[i] = counts ? load_pack<T, kPack>(source, ids[i], pack) : Loaded<T, kPack>{};
        gains[i] = counts ? bags.weight<S>(first + i) : S{0};
      }
      for (int i = 0; i < kInFlight; ++i) {
        for (int c = 0; c < kPack; ++c) {
          sums.values[c] += S(rows[i].values[c]) * gains[i];
        }
      }
    }
    return sums;
  }

  __device__ Sums sum_bag(int64_t bag, int64_t pack) const {
    const int64_t begin = bags.begin(bag);
    const int64_t end = bags.end(bag);
    Sums sums = sum_entries(begin, smaller(end, begin + chunk_size), pack);
    const int64_t later = count_later_chunks(end - begin, chunk_size);
    TSG_KEEP_ROLLED
    for (int64_t i = 0; i < (later > kMaxSerialChunks ? 1 : later); ++i) {
      const Sums more = partial(begin / chunk_size + 1 + i, pack);
      for (int c = 0; c < kPack; ++c) {
        sums.values[c] += more.values[c];
      }
    }
    const S scale = bags.scale<S>(bag);
    for (int c = 0; c < kPack; ++c) {
      sums.values[c] *= scale;
    }
    return sums;
  }
};

// Calls `sink(row, pack, sums)` for each pack of each bag.
template <class T, int kPack, class Sink>
void pool_into(const Context& context, const Pooling& pooling, const Sink& sink) {
  const BagSummer<T, kPack> summer(pooling);
  const Indices targets = pooling.targets;
  for_each_cell(
      context, pooling.bags.num_bags, pooling.source.width / kPack,
      [=] __device__(int64_t bag, Stride packs) {
        const int64_t row = targets.or_position(bag);
        for (const int64_t pack : packs) {
          sink(row, pack, summer.sum_bag(bag, pack));
        }
      },
      pooling.live_bags);
}

}  // namespace tsg
