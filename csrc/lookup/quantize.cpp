#include "lookup/quantize.h"

#include <cmath>

#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

TSG_HOST_DEVICE bool is_finite_float(float value) {
  return (bits_as<uint32_t>(value) & 0x7f800000U) != 0x7f800000U;
}

template <class Half>
void round_values(const Context& context, const float* values, int64_t count, Half* out,
                  int64_t* from_end) {
  for_each(context, count, [=] TSG_HOST_DEVICE(int64_t i) { out[i] = Half(values[i]); });
  find_first(context, count, from_end, [=] TSG_HOST_DEVICE(int64_t i) {
    return is_finite_float(values[i]) && !is_finite_float(float(out[i]));
  });
}

// Adding 2^23 rounds to the nearest whole number, and ties to the even one.
TSG_HOST_DEVICE uint8_t nearest_code(float value, int largest) {
  const float clamped = value > 0 ? smaller(value, float(largest)) : 0.0F;
  return static_cast<uint8_t>(bits_as<uint32_t>(clamped + 0x1p23F));
}

template <class Row>
void encode_rows(const Context& context, const Matrix& rows, uint8_t* out, int64_t* from_end) {
  const float* values = rows.row<float>(0);
  const int64_t width = rows.width;
  find_first(context, rows.rows * width, from_end, [=] TSG_HOST_DEVICE(int64_t i) {
    return !is_finite_float(float(Float16(values[i])));
  });
  for_each_row(context, rows.rows, rows.rows * width, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const float* row = values + i * width;
    float least = width > 0 ? row[0] : 0.0F;
    float most = least;
    for (const int64_t column : team.share(0, width)) {
      least = smaller(least, row[column]);
      most = larger(most, row[column]);
    }
    least = team.reduce(least, [](float a, float b) { return smaller(a, b); });
    most = team.reduce(most, [](float a, float b) { return larger(a, b); });
    const Float16 bias(least + 0.0F);  // either zero becomes +0, whichever the team found first
    const Float16 step((most - float(bias)) / Row::kLargestCode);
    const Float16 scale = float(step) == 0 ? Float16(1.0F) : step;
    uint8_t* bytes = out + i * Row::size_for(width);
    if (team.leads()) {
      const uint32_t head = scale.bits | uint32_t{bias.bits} << 16;
      memcpy(bytes, &head, sizeof(head));
    }
    const float inverse = 1 / float(scale);
    const float offset = float(bias);
    const auto code = [&](int64_t column) {
      return nearest_code((row[column] - offset) * inverse, Row::kLargestCode);
    };
    for (const int64_t byte : team.share(0, Row::size_for(width) - Row::kHeadBytes)) {
      const int second = Row::kBits == 4 && 2 * byte + 1 < width ? code(2 * byte + 1) << 4 : 0;
      bytes[Row::kHeadBytes + byte] = static_cast<uint8_t>(code(byte * (8 / Row::kBits)) | second);
    }
  });
}

}  // namespace

int64_t quantized_row_bytes(DType format, int64_t width) {
  if (format == DType::kInt8Rows) {
    return QuantizedRow<8>::size_for(width);
  }
  return format == DType::kInt4Rows ? QuantizedRow<4>::size_for(width) : 2 * width;
}

int64_t quantize_rows(const Context& context, const Matrix& rows, DType format, uint8_t* out) {
  const int64_t count = rows.rows * rows.width;
  const auto from_end = zeroed<int64_t>(context, 1);
  const float* values = rows.row<float>(0);
  if (format == DType::kInt8Rows) {
    encode_rows<QuantizedRow<8>>(context, rows, out, from_end.get());
  } else if (format == DType::kInt4Rows) {
    encode_rows<QuantizedRow<4>>(context, rows, out, from_end.get());
  } else if (format == DType::kFloat16) {
    round_values(context, values, count, reinterpret_cast<Float16*>(out), from_end.get());
  } else {
    round_values(context, values, count, reinterpret_cast<BFloat16*>(out), from_end.get());
  }
  const int64_t distance = read_value(context, from_end.get());
  return distance == 0 ? -1 : count - distance;
}

}  // namespace tsg
