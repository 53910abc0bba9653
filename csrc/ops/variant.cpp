// Splits a ragged tensor into one part for each row, and joins such parts again. The parts' splits
// are listed part by part, outermost level first. The shapes depend on the splits, so the splits
// are read on the host, while the values stay on the device.
#include "core/limits.h"
#include "device/block_copy.h"
#include "device/checks.h"
#include "device/device.h"
#include "ops/register.h"

namespace tsg {
namespace {

using Splits = std::vector<int64_t>;

Matrix packed_rows(Call& call, Name name, const Tensor& tensor, int64_t row_dims = 1) {
  return call.rows(name, call.contiguous(name, tensor), row_dims);
}

char* row_address(const Matrix& packed, int64_t row) {
  return static_cast<char*>(packed.data) + row * packed.width * packed.element_bytes;
}

// Appends one ragged tensor's `rank` levels of splits to `levels`, and queues checks of each
// against the next. The outermost level is `lists[first]`.
void read_levels(Call& call, Checks& checks, const char* name, const Tensors& lists, int64_t first,
                 int64_t rank, int64_t num_values, std::vector<Indices>& levels) {
  for (int64_t i = first; i < first + rank; ++i) {
    levels.push_back(call.index_vector({name, i}, lists[i]));
    require_type({name, i}, lists[i], lists[0].scalar_type());
  }
  for (int64_t i = first + rank - 1; i >= first; --i) {
    const bool innermost = i == first + rank - 1;
    checks.offsets({name, i}, levels[i], innermost ? num_values : levels[i + 1].size - 1,
                   innermost ? "values" : "rows in the level below", /*include_last_offset=*/true);
  }
}

// Reads many small vectors of one type with a single wait.
Splits download_all(const Call& call, const std::vector<Indices>& vectors) {
  if (vectors.empty()) {
    return {};
  }
  Indices all = vectors[0];
  const int64_t bytes = all.is_int64 ? 8 : 4;
  all.size = 0;
  for (const Indices& vector : vectors) {
    all.size += vector.size;
  }
  const auto memory = call.allocate(all.size, bytes);
  all.data = memory.get();
  std::vector<BlockCopy> copies;
  copies.reserve(vectors.size());
  auto* to = static_cast<char*>(all.data);
  for (const Indices& vector : vectors) {
    copies.push_back({std::exchange(to, to + vector.size * bytes), vector.data, vector.size});
  }
  copy_blocks(call, copies, bytes);
  return download(call, all);
}

template <class Id>
Tensors upload_all_as(const Call& call, const std::vector<Splits>& vectors, ScalarType type) {
  std::vector<Id> all;
  for (const Splits& vector : vectors) {
    require(std::in_range<Id>(vector.back()), "the result has ", vector.back(),
            " values, which int32 row splits cannot count; use int64 splits");
    all.insert(all.end(), vector.begin(), vector.end());
  }
  const auto memory = upload(call, all);
  Tensors tensors;
  std::vector<BlockCopy> copies;
  const Id* from = memory.get();
  for (const Splits& vector : vectors) {
    const int64_t size = std::ssize(vector);
    void* to = tensors.emplace_back(call.empty({size}, type)).mutable_data_ptr();
    copies.push_back({to, std::exchange(from, from + size), size});
  }
  copy_blocks(call, copies, sizeof(Id));
  return tensors;
}

// Uploads each vector as a tensor with the type of `like[0]`, or as int64 if `like` is empty.
Tensors upload_all(const Call& call, const std::vector<Splits>& vectors, const Tensors& like) {
  return !like.empty() && like[0].scalar_type() == ScalarType::Int
             ? upload_all_as<int32_t>(call, vectors, ScalarType::Int)
             : upload_all_as<int64_t>(call, vectors, ScalarType::Long);
}

std::tuple<Tensors, Tensors> to_variant(const Tensor& flat_values, const Tensors& nested_splits) {
  const int64_t rank = std::ssize(nested_splits);
  require_count("the ragged rank", rank, kMaxRaggedRank);
  Call call("flat_values", flat_values);
  Checks checks(call);
  const Matrix values = packed_rows(call, "flat_values", flat_values);
  std::vector<Indices> levels;
  read_levels(call, checks, "nested_row_splits", nested_splits, 0, rank, values.rows, levels);
  checks.run();
  const int64_t parts = rank == 0 ? values.rows : levels[0].size - 1;
  require_count("the number of parts", parts, kMaxParts);
  const Splits all_splits = download_all(call, levels);

  Tensors part_values;
  std::vector<Splits> part_splits;
  std::vector<BlockCopy> copies;
  for (int64_t part = 0; part < parts; ++part) {
    int64_t low = part;
    int64_t high = part + 1;
    const int64_t* splits = all_splits.data();
    for (int64_t level = 0; level < rank; splits += levels[level++].size) {
      if (level > 0) {
        for (int64_t& split : part_splits.emplace_back(splits + low, splits + high + 1)) {
          split -= splits[low];
        }
      }
      low = splits[low];
      high = splits[high];
    }
    const Shape shape = with_leading(rank == 0 ? Shape{} : Shape{high - low}, flat_values);
    const Tensor& out = part_values.emplace_back(call.empty(shape, flat_values.scalar_type()));
    copies.push_back({out.mutable_data_ptr(), row_address(values, low), out.numel()});
  }
  copy_blocks(call, copies, values.element_bytes);
  return {part_values, upload_all(call, part_splits, nested_splits)};
}

// Builds the joined tensor's splits from the parts' splits and their numbers of values.
std::vector<Splits> join_splits(const Splits& all_splits, const std::vector<Indices>& levels,
                                const std::vector<Matrix>& parts, int64_t rank) {
  std::vector<Splits> joined(rank + 1, Splits{0});
  const int64_t* splits = all_splits.data();
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    const int64_t rows = rank == 0 ? parts[part].rows : levels[part * rank].size - 1;
    require_count("the number of rows in the parts", joined[0].back() + rows, kMaxRows);
    joined[0].push_back(joined[0].back() + rows);
    for (int64_t level = 0; level < rank; ++level) {
      const int64_t size = levels[part * rank + level].size;
      const int64_t base = joined[level + 1].back();
      for (int64_t i = 1; i < size; ++i) {
        joined[level + 1].push_back(base + splits[i]);
      }
      splits += size;
    }
  }
  return joined;
}

std::tuple<Tensor, Tensors> from_variant(const Tensors& part_values, const Tensors& part_splits,
                                         bool stack) {
  require(!part_values.empty(),
          "part_values is empty, so the result has no type; pass at least one part");
  const int64_t count = std::ssize(part_values);
  const int64_t rank = std::ssize(part_splits) / count;
  require_length("part_splits", part_splits.size(), stack ? 0 : rank * count);
  require_count("the ragged rank", rank + 1, kMaxRaggedRank);
  const Tensor& first = part_values[0];
  Call call({"part_values", 0}, first);
  Checks checks(call);
  const int64_t row_dims = stack ? 0 : 1;  // a stacked part is one row
  std::vector<Matrix> parts;
  std::vector<Indices> levels;
  int64_t total = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Name name("part_values", i);
    const Matrix& part = parts.emplace_back(packed_rows(call, name, part_values[i], row_dims));
    require_type(name, part_values[i], first.scalar_type());
    require_shape(name, part_values[i], with_leading(Shape(row_dims, part.rows), first, row_dims));
    read_levels(call, checks, "part_splits", part_splits, i * rank, rank, part.rows, levels);
    total += part.rows;
    require_count("the number of values in the parts", total, kMaxRows);
  }
  checks.run();

  const Tensor out = call.empty(with_leading({total}, first, row_dims), first.scalar_type());
  const Matrix values = new_rows(out);
  std::vector<BlockCopy> copies;
  int64_t row = 0;
  for (const Matrix& part : parts) {
    copies.push_back({row_address(values, row), part.data, part.rows * part.width});
    row += part.rows;
  }
  copy_blocks(call, copies, values.element_bytes);
  if (stack) {
    return {out, {}};
  }
  const auto joined = join_splits(download_all(call, levels), levels, parts, rank);
  return {out, upload_all(call, joined, part_splits)};
}

Tensor to_variant_gradient(const std::vector<OptionalTensor>& grads, const Tensor& row_splits,
                           const Shape& shape, ScalarType type) {
  Call call("row_splits", row_splits);
  require(!shape.empty(), "dense_values_shape is [], but must have at least 1 dimension");
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    require_count({"dense_values_shape", dim}, shape[dim], kMaxRows);
  }
  const Indices offsets = call.index_vector("row_splits", row_splits);
  Checks checks(call);
  checks.offsets("row_splits", offsets, shape[0], "rows in dense_values_shape",
                 /*include_last_offset=*/true);
  checks.run();
  require_length("encoded_ragged_grad", grads.size(), offsets.size - 1);
  const Splits splits = download(call, offsets);
  Tensor out = call.empty(shape, type);
  const Matrix values = call.rows("dtype", out);
  std::vector<BlockCopy> copies;
  for (int64_t i = 0; i < std::ssize(grads); ++i) {
    const int64_t rows = splits[i + 1] - splits[i];
    const void* from = nullptr;
    if (const OptionalTensor& grad = grads[i]) {
      const Name name("encoded_ragged_grad", i);
      require_type(name, *grad, type);
      // A row of a plain tensor has lost its first dimension.
      const bool plain_row = rows == 1 && grad->dim() == out.dim() - 1;
      require_shape(name, *grad, with_leading(plain_row ? Shape{} : Shape{rows}, out));
      from = call.contiguous(name, *grad).const_data_ptr();
    }
    copies.push_back({row_address(values, splits[i]), from, rows * values.width});
  }
  copy_blocks(call, copies, values.element_bytes);
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<to_variant>(library, "ragged_tensor_to_variant");
  implement<from_variant>(library, "ragged_tensor_from_variant");
  implement<to_variant_gradient>(library, "ragged_tensor_to_variant_gradient");
}

}  // namespace tsg
