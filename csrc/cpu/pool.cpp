#include <algorithm>

#include "cpu/launch.h"
#include "cpu/tiles.h"

namespace tsg {
namespace {

// A chunk is also at least as long as a row is wide, which bounds the partial sums to one value per
// id.
constexpr int64_t kMinChunkSize = 1024;

void sum_chunk(const Pooling& pooling, const Chunk& chunk, char* out) {
  int64_t bounds[] = {chunk.begin, chunk.end};
  Pooling one_chunk;
  one_chunk.source = pooling.source;
  one_chunk.chunk_size = pooling.chunk_size;
  one_chunk.bags = pooling.bags;
  one_chunk.bags.offsets = Indices(bounds, 2);
  one_chunk.bags.mode = Mode::kSum;
  one_chunk.bags.scales = nullptr;
  const int64_t width = pooling.source.width;
  for (int64_t column = 0; column < width; column += kMaxColumns) {
    const Block block{0, 1, column, smaller(kMaxColumns, width - column)};
    sum_bags(one_chunk, block, out + column * sum_bytes(pooling.source.dtype), width);
  }
}

// Returns the distance between the block's target rows if they are evenly spaced, and otherwise 0.
// Within one feature of a stack they always are.
int64_t even_step(Indices targets, const Block& block) {
  return targets.typed([&](const auto* all) -> int64_t {
    const auto* rows = all + block.first_bag;
    const auto step = block.bags > 1 ? rows[1] - rows[0] : 1;
    bool is_even = true;
    for (int64_t i = 2; i < block.bags; ++i) {
      is_even &= rows[i] - rows[i - 1] == step;
    }
    return is_even ? step : 0;
  });
}

template <class T>
void write_through_tiles(const Context& context, const Pooling& pooling, const Matrix& out) {
  for_each_tile(context, pooling, [&](const Block& block) {
    alignas(64) Sum<T> tile[kTileCells];
    const Sum<T>* sums = tile;
    const char* starts[kMaxBlockBags];
    const NextRows next = next_rows(out, pooling.targets, block, starts);
    if (const int64_t step = std::is_same_v<T, Sum<T>> ? even_step(pooling.targets, block) : 0) {
      T* first = out.row<T>(pooling.targets[block.first_bag]) + block.first_column;
      return sum_bags(pooling, block, first, step * out.row_stride, next);
    }
    sum_bags(pooling, block, tile, block.columns, next);
    vectorized([sums, block, out, targets = pooling.targets]<int>() {
      for (int64_t i = 0; i < block.bags; ++i) {
        T* row = out.row<T>(targets.or_position(block.first_bag + i)) + block.first_column;
#pragma omp simd
        for (int64_t column = 0; column < block.columns; ++column) {
          row[column] = T(sums[i * block.columns + column]);
        }
      }
    });
  });
}

// Each thread goes through all the entries, and adds those of its own bags, in their order.
template <class T, class S = Sum<T>>
void add_entries(const Context& context, const Matrix& source, const Bags& bags,
                 const Matrix& out) {
  constexpr int64_t kAhead = 8;
  const int64_t width = out.width;
  const auto wider = context.scratch<S>(std::is_same_v<T, S> ? 0 : out.rows * width);
  S* sums = std::is_same_v<T, S> ? static_cast<S*>(out.data) : wider.get();
  const int64_t tasks = count_tasks(context, pooling_work(bags, source), 1);
  run_tasks(context, tasks, [&](int64_t task) {
    const int64_t first = part_begin(out.rows, tasks, task);
    const int64_t end = part_begin(out.rows, tasks, task + 1);
    vectorized([=]<int>() {
      std::fill(sums + first * width, sums + end * width, 0);
      for (int64_t j = 0; j < bags.num_ids; ++j) {
        if (const int64_t bag = bags.bag_of_entry[j]; bag >= first && bag < end) {
          const int64_t later = bags.bag_of_entry[smaller(j + kAhead, bags.num_ids - 1)];
          prefetch(sums + later * width, width * sizeof(S));
          const T* row = source.row<T>(bags.ids[j]);
          const S weight = bags.weight<S>(j);
#pragma omp simd
          for (int64_t column = 0; column < width; ++column) {
            sums[bag * width + column] += weight * S(row[column]);
          }
        }
      }
      for (int64_t i = first * width; !std::is_same_v<T, S> && i < end * width; ++i) {
        static_cast<T*>(out.data)[i] = T(sums[i]);
      }
    });
  });
}

}  // namespace

void pool_unordered(const Context& context, const Matrix& source, const Bags& bags,
                    const Matrix& out) {
  with_float_type(out.dtype, [&]<class T>() { add_entries<T>(context, source, bags, out); });
}

void prepare_pooling(const Context& context, Pooling& pooling) {
  const Bags& bags = pooling.bags;
  const int64_t width = pooling.source.width;
  const int64_t chunk_size = pooling.chunk_size = larger(kMinChunkSize, width);
  if (!pooling.may_have_long_bags()) {
    return;
  }
  const int64_t windows = divide_up(bags.num_ids, chunk_size);
  const int64_t row_bytes = width * sum_bytes(pooling.source.dtype);
  pooling.partial_sums = context.allocate(windows, row_bytes);
  auto* partial_sums = static_cast<char*>(pooling.partial_sums.get());
  run_ranges(context, windows, bags.num_ids * (1 + width / 16), [&](int64_t begin, int64_t end) {
    for (int64_t window = begin; window < end; ++window) {
      const Chunk chunk = later_chunk_in(bags, window, chunk_size);
      if (!chunk.empty()) {
        sum_chunk(pooling, chunk, partial_sums + window * row_bytes);
      }
    }
  });
}

void write_rows(const Context& context, const Pooling& pooling, const Matrix& out) {
  if (out.dtype != sum_dtype(out.dtype) || pooling.targets.present()) {
    with_float_type(out.dtype, [&]<class T>() { write_through_tiles<T>(context, pooling, out); });
    return;
  }
  for_each_tile(context, pooling, [&](const Block& block) {
    const int64_t cell = block.first_bag * out.row_stride + block.first_column;
    sum_bags(pooling, block, static_cast<char*>(out.data) + cell * out.element_bytes,
             out.row_stride);
  });
}

}  // namespace tsg
