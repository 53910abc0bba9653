#include "cpu/sum_bags.h"

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/prefetch.h"

namespace tsg {
namespace {

constexpr int64_t kLinesAhead = 64;

template <class S, int kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(S))]] = S;
};

// kCount sums that stay in vector registers.
template <class S, int kCount, int kVectorBytes>
class Registers {
 public:
  template <class T>
  void add(const T* values) {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      Vector loaded;
      load(loaded, values + i * kLanes);
      sums_[i] += loaded;
    }
  }

  template <class T>
  void add(const T* values, S gain) {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      Vector loaded;
      load(loaded, values + i * kLanes);
      sums_[i] += loaded * gain;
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
  static constexpr int kLanes = smaller<int>(kCount, kVectorBytes / sizeof(S));
  static constexpr int kVectors = kCount / kLanes;
  using Vector = typename VectorOf<S, kLanes>::Type;

  template <class T>
  static void load(Vector& out, const T* values) {
    if constexpr (std::is_same_v<T, S>) {
      memcpy(&out, values, sizeof(Vector));
    } else {
      S widened[kLanes];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        widened[lane] = S(values[lane]);
      }
      memcpy(&out, widened, sizeof(Vector));
    }
  }

  Vector sums_[kVectors] = {};
};

// `out` holds the sum of a long bag's first chunk. Adds the others, and scales the whole.
template <class S>
[[gnu::noinline]] void finish_long_bag(const Pooling& pooling, const Block& block, int64_t bag,
                                       S* out) {
  const Bags& bags = pooling.bags;
  const S* partial_sums = static_cast<const S*>(pooling.partial_sums.get()) + block.first_column;
  const int64_t chunk = pooling.chunk_size;
  for (int64_t begin = bags.begin(bag) + chunk; begin < bags.end(bag); begin += chunk) {
    const S* partial = partial_sums + begin / chunk * pooling.source.width;
    for (int64_t column = 0; column < block.columns; ++column) {
      out[column] += partial[column];
    }
  }
  const S scale = bags.scale<S>(bag);
  for (int64_t column = 0; column < block.columns; ++column) {
    out[column] *= scale;
  }
}

// Stands for absent ids.
struct Positions {
  int64_t operator[](int64_t position) const { return position; }
};

// Sums kHalf columns from the block's start and kHalf up to its end. Where the halves overlap they
// hold the same sums, so one loop serves every width from kHalf to 2 * kHalf, with no remainder.
// kHalf == 0 stands for a single column.
template <class T, int kHalf, class Ids>
void sum_block(const Pooling& pooling, const Block& block, Ids ids, Sum<T>* out,
               int64_t out_stride) {
  using S = Sum<T>;
  vectorized([&pooling, block, ids, out, out_stride]<int kVectorBytes>() {
    constexpr int kCount = larger(kHalf, 1);
    const Bags bags = pooling.bags;
    const Matrix source = pooling.source;
    const int64_t chunk = pooling.chunk_size;
    const auto* weights = static_cast<const S*>(bags.weights);
    const T* first_cell = &source.at<T>(0, block.first_column);
    const int64_t second_half = block.columns - kCount;
    const RowPrefetcher prefetcher(source, block.first_column, block.columns);
    const int64_t distance = prefetch_distance(block.columns * sizeof(T), kLinesAhead);
    const int64_t last_position = bags.num_ids - 1;

    int64_t begin = bags.begin(block.first_bag);
    for (int64_t i = 0; i < block.bags; ++i) {
      const int64_t bag = block.first_bag + i;
      const int64_t end = bags.end(bag);
      Registers<S, kCount, kVectorBytes> left;
      Registers<S, kCount, kVectorBytes> right;
      for (int64_t j = begin, stop = smaller(end, begin + chunk); j < stop; ++j) {
        const int64_t upcoming = ids[smaller(j + distance, last_position)];
        if constexpr (kHalf == 0) {
          prefetcher.fetch_first_line(upcoming);
        } else {
          prefetcher.fetch<2 * kHalf * sizeof(T)>(upcoming);
        }
        const int64_t id = ids[j];
        if (id == bags.padding_id) [[unlikely]] {
          continue;
        }
        const T* row = first_cell + id * source.row_stride;
        if (weights != nullptr) {
          left.add(row, weights[j]);
          right.add(row + second_half, weights[j]);
        } else {
          left.add(row);
          right.add(row + second_half);
        }
      }
      const bool is_long = end - begin > chunk;
      const S scale = is_long ? S{1} : bags.scale<S>(bag);
      S* sums = out + i * out_stride;
      left.store(sums, scale);
      if constexpr (kHalf > 0) {
        right.store(sums + second_half, scale);
      }
      if (is_long) [[unlikely]] {
        finish_long_bag(pooling, block, bag, sums);
      }
      begin = end;
    }
  });
}

// Reads ids of either width, or positions. Testing which costs little beside a row of values.
struct AnyIds {
  Indices ids;
  int64_t operator[](int64_t position) const { return ids.or_position(position); }
};

template <class T>
void sum_column(const Pooling& pooling, const Block& block, Sum<T>* out, int64_t out_stride) {
  const auto run = [&](auto ids) { sum_block<T, 0>(pooling, block, ids, out, out_stride); };
  if (pooling.bags.ids.present()) {
    pooling.bags.ids.typed(run);
  } else {
    run(Positions{});
  }
}

template <class T, int kHalf = kMaxColumns / 2>
void sum_columns(const Pooling& pooling, const Block& block, Sum<T>* out, int64_t out_stride) {
  if constexpr (kHalf == 0) {
    sum_column<T>(pooling, block, out, out_stride);
  } else if (block.columns > kHalf) {
    sum_block<T, kHalf>(pooling, block, AnyIds{pooling.bags.ids}, out, out_stride);
  } else {
    sum_columns<T, kHalf / 2>(pooling, block, out, out_stride);
  }
}

}  // namespace

void sum_bags(const Pooling& pooling, const Block& block, void* out, int64_t out_stride) {
  with_float_type(pooling.source.dtype, [&]<class T>() {
    auto* sums = static_cast<Sum<T>*>(out);
    if (pooling.source.rows == 0) {  // so every bag is empty, and there is no memory to point into
      for (int64_t i = 0; i < block.bags; ++i) {
        std::fill_n(sums + i * out_stride, block.columns, 0);
      }
    } else if (pooling.source.column_stride == 1) {
      sum_columns<T>(pooling, block, sums, out_stride);
    } else {
      for (int64_t i = 0; i < block.columns; ++i) {
        const Block column{block.first_bag, block.bags, block.first_column + i, 1};
        sum_column<T>(pooling, column, sums + i, out_stride);
      }
    }
  });
}

}  // namespace tsg
