// Hashes, parses and crosses columns of raw values.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/bags.h"
#include "core/hashes.h"
#include "device/context.h"

namespace tsg {

// Strings, or integers that stand for their decimal digits.
struct Column {
  int64_t count = 0;
  const uint8_t* bytes = nullptr;
  Indices splits;    // of the bytes
  Indices integers;  // if present, used in place of `bytes` and `splits`
  bool is_unsigned = false;
};

struct Hashing {
  int64_t num_bins = 0;  // 0 keeps the whole hash
  std::optional<std::string_view> mask;
  std::optional<hashing::Pair> salt;
};

void hash_column(const Context& context, const Column& column, const Hashing& how, int64_t* out);

void read_numbers(const Context& context, const Column& strings, char point, double empty,
                  double* out);

// Hashes the Cartesian product of several columns, row by row. Each column is a Bags with one bag
// per row.
class Cross {
 public:
  Cross(const Context& context, const std::vector<Bags>& columns);

  // Fills in the result's splits, and returns the number of values. To avoid overflow, a row with
  // more than kMaxIds values counts as kMaxIds + 1. On CUDA this waits for the stream.
  int64_t count(int64_t* splits) const;

  void write(const int64_t* splits, int64_t total, uint64_t key, int64_t num_bins,
             int64_t* out) const;

 private:
  const Context* context_;
  Scratch<Bags> columns_;
  int64_t num_columns_;
  int64_t rows_;
  bool one_a_row_;
};

}  // namespace tsg
