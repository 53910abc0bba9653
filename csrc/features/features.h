// From raw values to ids.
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
  Indices integers;  // present in place of both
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

// Each column is a Bags, with one bag a row.
class Cross {
 public:
  Cross(const Context& context, const std::vector<Bags>& columns);

  // Fills in the result's splits, and returns the last. A row that is past the limit of one call
  // counts as just past it. On CUDA this waits for the stream.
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
