// The hot loops of pooling for quantised rows. Their results are bit for bit those of pooling the
// decoded rows.
#include "core/quantized.h"
#include "cpu/sum_run.h"

namespace tsg {
namespace {

using Eight = VectorOf<float, 8>::Type;

// Decodes some columns of a row at a time, as code * scale + bias. This portable form needs no
// vector instructions.
template <class Row, bool kHasAvx2>
struct Decoder {
  Row row;
  float scale = row.scale();
  float bias = row.bias();

  template <class Vector>
  void read(int64_t first, Vector& out) const {
    constexpr int kLanes = int{sizeof(Vector)} / int{sizeof(float)};
    float values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = static_cast<float>(row.code(first + lane)) * scale + bias;
    }
    memcpy(&out, values, sizeof(Vector));
  }
};

#ifdef __x86_64__
// A code times a float16 is exact, so a fused multiply-add rounds as the two steps do.
template <class Row>
struct Decoder<Row, true> {
  Row row;
  __m256 scale;
  __m256 bias;

  [[gnu::target("avx2,f16c")]] explicit Decoder(Row source) : row(source) {
    const __m128 both = _mm_cvtph_ps(_mm_loadu_si32(row.bytes));
    scale = _mm256_broadcastss_ps(both);
    bias = _mm256_broadcastss_ps(_mm_movehdup_ps(both));
  }

  // To read several 4-bit codes, `first` must be even.
  template <class Vector>
  [[gnu::target("avx2,fma")]] void read(int64_t first, Vector& out) const {
    constexpr int kLanes = int{sizeof(Vector)} / int{sizeof(float)};
    __m256i codes;
    if constexpr (kLanes == 1) {
      codes = _mm256_set1_epi32(row.code(first));
    } else if constexpr (Row::kBits == 8) {
      int64_t packed = 0;
      memcpy(&packed, row.codes_from(first), kLanes);
      codes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(packed));
    } else {
      int32_t packed = 0;
      memcpy(&packed, row.codes_from(first), kLanes / 2);
      const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
      codes = _mm256_and_si256(_mm256_srlv_epi32(_mm256_set1_epi32(packed), shifts),
                               _mm256_set1_epi32(15));
    }
    const __m256 values = _mm256_fmadd_ps(_mm256_cvtepi32_ps(codes), scale, bias);
    memcpy(&out, &values, sizeof(Vector));
  }
};
#endif

// Sums kHalf columns from the block's start. If kHalves is 2, it also sums the kHalf columns up to
// the block's end, as `sum_run` does.
template <class Row, int kHalf, int kHalves, class Entries>
void sum_rows(const Pooling& pooling, const Block& block, Entries entries, const Run<float>& run) {
  vectorized([&pooling, block, entries, run]<int kVectorBytes>() {
    constexpr bool kHasAvx2 = kVectorBytes >= int{sizeof(Eight)};
    constexpr int kLanes = smaller(kHalf, kHasAvx2 ? 8 : 4);
    constexpr int kVectors = kHalf / kLanes;
    constexpr int64_t kMostBytes = Row::size_for(int64_t{kHalf} * kHalves);
    using Vector = typename VectorOf<float, kLanes>::Type;
    const Bags bags = pooling.bags;
    const uint8_t* rows = pooling.source.row<uint8_t>(0);
    const int64_t stride = pooling.source.row_stride;
    const int64_t starts[] = {block.first_column, block.first_column + block.columns - kHalf};
    const int64_t last_byte = Row::size_for(block.first_column + block.columns) - 1;
    const int64_t distance = prefetch_distance(kMostBytes, kSourceLinesAhead);
    const int64_t last_to_prefetch = bags.num_ids - distance;

    const auto sum_each = [&](const auto& end_of) {
      float* out = run.out;
      int64_t j = run.bounds[0];
      for (int64_t i = 0; i < run.count; ++i, out += run.out_stride) {
        run.next.fetch(i);
        Vector sums[kHalves * kVectors] = {};
        for (const int64_t end = end_of(i, j); j < end; ++j) {
          if (j < last_to_prefetch) [[likely]] {
            const uint8_t* later = rows + entries.id(j + distance) * stride;
            __builtin_prefetch(later);
            for (int64_t back = 0; back < kMostBytes - Row::kHeadBytes; back += kCacheLine) {
              __builtin_prefetch(later + last_byte - back);
            }
          }
          const int64_t id = entries.id(j);
          if (entries.skips(id)) [[unlikely]] {
            continue;
          }
          const Decoder<Row, kHasAvx2> decoder{Row{rows + id * stride}};
          const float gain = entries.template weight<float>(bags, j);
#pragma GCC unroll 32
          for (int k = 0; k < kHalves * kVectors; ++k) {
            Vector values;
            decoder.read(starts[k / kVectors] + int64_t{k % kVectors} * kLanes, values);
            if constexpr (Entries::kWeighted) {
              values *= gain;
            }
            sums[k] += values;
          }
        }
        const float scale = run.scales[run.even ? 0 : i];
#pragma GCC unroll 32
        for (int k = 0; k < kHalves * kVectors; ++k) {
          const Vector scaled = sums[k] * scale;
          memcpy(out + (starts[k / kVectors] - block.first_column) + int64_t{k % kVectors} * kLanes,
                 &scaled, sizeof(Vector));
        }
      }
    };
    // One id a bag is the commonest input, and then the loop over a bag's entries goes away.
    if (!Entries::kWeighted && run.even && bags.bag_size == 1) {
      sum_each([](int64_t /*bag*/, int64_t begin) { return begin + 1; });
    } else {
      sum_each([&](int64_t bag, int64_t begin) {
        return run.even ? begin + bags.bag_size : run.bounds[bag + 1];
      });
    }
  });
}

template <class Row, int kHalf, int kHalves>
void sum_any_entries(const Pooling& pooling, const Block& block, const Run<float>& run) {
  const Bags& bags = pooling.bags;
  if (!bags.ids.is_int64 && bags.padding_id == kNoPadding && bags.weights == nullptr) {
    const PlainEntries<const int32_t*, false> entries{static_cast<const int32_t*>(bags.ids.data)};
    sum_rows<Row, kHalf, kHalves>(pooling, block, entries, run);
  } else {
    sum_rows<Row, kHalf, kHalves>(pooling, block, AnyEntries{bags.ids, bags.padding_id}, run);
  }
}

template <class Row, int kHalf = kMaxColumns / 2>
void sum_any_width(const Pooling& pooling, const Block& block, const Run<float>& run) {
  if constexpr (kHalf > 1) {
    if (block.columns <= kHalf && !(kHalf == 8 && block.columns == 8)) {
      return sum_any_width<Row, kHalf / 2>(pooling, block, run);
    }
  }
  if constexpr (kHalf == 8) {
    if (block.columns == 8) {  // which is one whole vector
      return sum_any_entries<Row, 8, 1>(pooling, block, run);
    }
  }
  sum_any_entries<Row, kHalf, 2>(pooling, block, run);
}

}  // namespace

void sum_quantized_run(const Pooling& pooling, const Block& block, const Run<float>& run) {
  if (pooling.source.dtype == DType::kInt8Rows) {
    return sum_any_width<QuantizedRow<8>>(pooling, block, run);
  }
  // The last column of an odd width is summed separately, because the second half would otherwise
  // start inside a byte.
  const int64_t even = block.columns / 2 * 2;
  if (even > 0) {
    sum_any_width<QuantizedRow<4>>(pooling, {block.first_bag, block.bags, block.first_column, even},
                                   run);
  }
  if (even < block.columns) {
    Run<float> last = run;
    last.out += even;
    sum_any_width<QuantizedRow<4>>(
        pooling, {block.first_bag, block.bags, block.first_column + even, 1}, last);
  }
}

}  // namespace tsg
