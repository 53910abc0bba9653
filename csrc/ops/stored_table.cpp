#include "ops/stored_table.h"

#include "core/limits.h"
#include "device/checks.h"
#include "device/device.h"
#include "index/compact.h"
#include "lookup/products.h"
#include "lookup/quantize.h"
#include "ops/register.h"

namespace tsg {
namespace {

Matrix read_quantized_rows(Call& call, Name name, const StoredArguments& given) {
  const DType format = parse_format({"formats", name.index}, given.format);
  const int64_t width = given.like.size(1);
  require_count("the width", width, kMaxIds);
  require_type(name, given.rows, ScalarType::Byte);
  Matrix rows = new_rows(call.contiguous(name, given.rows));
  require(rows.width == quantized_row_bytes(format, width), name, " has rows of ", rows.width,
          " bytes, but ", width, " values in ", given.format, " take ",
          quantized_row_bytes(format, width));
  const bool is_half = format == DType::kFloat16 || format == DType::kBFloat16;
  if (is_half && reinterpret_cast<uintptr_t>(rows.data) % 2 != 0) {
    rows = new_rows(call.converted(given.rows, ScalarType::Byte));
  }
  return {rows.data, format, is_half ? 2 : 1, rows.rows, width, is_half ? width : rows.width};
}

Tensor quantize(const Tensor& rows, const OptionalTensor& ids, const std::string& format) {
  Call call("rows", rows);
  require_dims("rows", rows, 2);
  const Indices listed = ids ? call.indices("ids", *ids) : Indices();
  if (ids) {
    require_shape("ids", *ids, {rows.size(0)});
  }
  return quantized(call, rows, listed, parse_format("format", format));
}

}  // namespace

DType parse_format(Name name, const std::string& text) {
  if (text == "int8" || text == "int4") {
    return text == "int8" ? DType::kInt8Rows : DType::kInt4Rows;
  }
  require(text == "float16" || text == "bfloat16", name, " is '", text,
          "', but must be 'int8', 'int4', 'float16' or 'bfloat16'");
  return text == "float16" ? DType::kFloat16 : DType::kBFloat16;
}

Tensor quantized(Call& call, const Tensor& rows, Indices ids, DType format) {
  Matrix source{const_cast<void*>(call.gains("rows", rows, DType::kFloat32)), DType::kFloat32, 4};
  source.rows = rows.size(0);
  source.width = source.row_stride = rows.size(1);
  require_count("the width", source.width, kMaxIds);
  Tensor out =
      call.empty({source.rows, quantized_row_bytes(format, source.width)}, ScalarType::Byte);
  const int64_t bad =
      quantize_rows(call, source, format, static_cast<uint8_t*>(out.mutable_data_ptr()));
  if (bad >= 0) {
    const int64_t row = bad / source.width;
    const bool is_bfloat = format == DType::kBFloat16;
    fail("the row of id ", ids.present() ? read_index(call, ids, row) : row, " has the value ",
         read_value(call, source.row<float>(0) + bad), ", which ", is_bfloat ? "b" : "",
         "float16 cannot hold; mend that row, or serve this model ",
         is_bfloat ? "" : "in bfloat16 or ", "in its own type");
  }
  return out;
}

StoredTable::StoredTable(Call& call, Name name, const StoredArguments& given) {
  const Name like_name("like", name.index);
  call.require_usable(name, given.rows);
  call.require_usable(like_name, given.like);
  call.require_usable({"coarse", name.index}, given.coarse);
  call.require_usable({"fine", name.index}, given.fine);
  require_dims(name, given.rows, 2);
  require_dims(like_name, given.like, 2);
  if (given.format.empty()) {
    rows = call.float_rows(name, given.rows);
    require_type(like_name, given.like, given.rows.scalar_type());
    require_shape(like_name, given.like, {given.like.size(0), rows.width});
  } else {
    require_float(like_name, given.like);
    rows = read_quantized_rows(call, name, given);
  }
  result_type = given.like.scalar_type();
  pooled_type = given.format.empty() ? result_type : ScalarType::Float;
  num_ids = given.num_embeddings == kAsManyAsRows ? rows.rows : given.num_embeddings;
  require_count("the number of rows", num_ids, kMaxRows);
  if (given.fine.numel() == 0 && num_ids == rows.rows) {
    return;
  }
  const auto read_words = [&](Name own, const Tensor& words) {
    const Indices values = call.index_vector(own, words);
    require_type(own, words, ScalarType::Long);
    return static_cast<const CompactWord*>(values.data);
  };
  require_count("the number of stored rows", rows.rows, kMaxIds);
  index = {read_words("coarse", given.coarse), read_words("fine", given.fine), uint64_t(num_ids),
           uint64_t(given.fine.numel()), uint64_t(rows.rows)};
  require_shape("coarse", given.coarse, {divide_up(num_ids, kIdsPerCoarseWord)});
}

void StoredTable::pool(const Context& context, const Bags& bags, const Matrix& out, int64_t* missed,
                       Indices targets) const {
  if (index) {
    pool_compact(context, *index, rows, bags, out, missed, targets);
  } else {
    Lookup(context, rows, bags, targets).write(out);
  }
}

void StoredTable::fail_damaged() const {
  fail("coarse and fine are damaged: they point past the ", index ? index->fine_words : 0,
       " words of fine or the ", rows.rows, " stored rows; compact the trained table again");
}

TSG_KERNELS(library) {
  implement<quantize>(library, "_quantize_rows", "");
}

}  // namespace tsg
