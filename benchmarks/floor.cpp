// The memory floor: only the reads and writes that no embedding step can avoid.
#include <cstdint>

namespace {

constexpr int64_t kLine = 64;

void prefetch(const char* row, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kLine) {
    __builtin_prefetch(row + offset);
  }
}

// Memory moves a line at a time, so touching one word of each line costs the same traffic.
void rewrite(char* row, int64_t bytes, uint16_t zero) {
  for (int64_t offset = 0; offset < bytes; offset += kLine) {
    *reinterpret_cast<uint16_t*>(row + offset) ^= zero;
  }
}

}  // namespace

// `state` holds each row's slots side by side. `zero` is 0, which the compiler cannot know.
// With `out_bytes` above 0, it also writes an output of that size and reads its gradient, in order.
extern "C" int64_t memory_floor(char* table, int64_t row_bytes, char* state, int64_t state_bytes,
                                const int64_t* ids, int64_t num_ids, const int64_t* distinct,
                                int64_t num_distinct, char* out, const char* grad,
                                int64_t out_bytes, int64_t threads, int64_t zero) {
  const int64_t ahead = 1 + 64 / (1 + row_bytes / kLine);
  int64_t total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
#pragma omp for schedule(static)
    for (int64_t i = 0; i < num_ids; ++i) {
      prefetch(table + ids[i + ahead < num_ids ? i + ahead : i] * row_bytes, row_bytes);
      for (int64_t offset = 0; offset < row_bytes; offset += kLine) {
        total += table[ids[i] * row_bytes + offset];
      }
    }
    if (out_bytes > 0) {
#pragma omp for schedule(static)
      for (int64_t offset = 0; offset < out_bytes; offset += kLine) {
        out[offset] = grad[offset];
      }
    }
#pragma omp for schedule(static)
    for (int64_t i = 0; i < num_distinct; ++i) {
      const int64_t next = distinct[i + ahead / 2 < num_distinct ? i + ahead / 2 : i];
      prefetch(table + next * row_bytes, row_bytes);
      prefetch(state + next * state_bytes, state_bytes);
      rewrite(table + distinct[i] * row_bytes, row_bytes, zero);
      rewrite(state + distinct[i] * state_bytes, state_bytes, zero);
    }
  }
  return total;
}
