// Rows of 8-bit or 4-bit codes. Saved models hold this layout, which is FBGEMM's, so it is frozen.
#pragma once

#include "core/views.h"

namespace tsg {

// A row holds a float16 scale, a float16 bias, and then the codes. Of two 4-bit codes in a byte,
// the first is in the low bits. In a Matrix of such rows, `width` counts codes and `row_stride`
// counts bytes.
template <int kCodeBits>
struct QuantizedRow {
  static constexpr int kBits = kCodeBits;
  static constexpr int kLargestCode = (1 << kBits) - 1;
  static constexpr int64_t kHeadBytes = 4;

  const uint8_t* bytes;

  TSG_HOST_DEVICE static constexpr int64_t size_for(int64_t width) {
    return kHeadBytes + divide_up(width * kBits, 8);
  }

  // Reads a float16 byte by byte, because rows of an odd size are not aligned.
  TSG_HOST_DEVICE float half_at(int first) const {
    return float(bits_as<Float16>(static_cast<uint16_t>(bytes[first] | bytes[first + 1] << 8)));
  }
  TSG_HOST_DEVICE float scale() const { return half_at(0); }
  TSG_HOST_DEVICE float bias() const { return half_at(2); }

  TSG_HOST_DEVICE const uint8_t* codes_from(int64_t column) const {
    return bytes + kHeadBytes + (kBits == 8 ? column : column >> 1);
  }
  TSG_HOST_DEVICE int code(int64_t column) const {
    return kBits == 8 ? *codes_from(column) : *codes_from(column) >> (column & 1) * 4 & 15;
  }
};

template <class T>
inline constexpr bool kIsQuantized = requires { T::kLargestCode; };

// As `with_float_type`, for the source of a lookup, which may also be quantised.
template <class Body>
void with_source_type(DType dtype, const Body& body) {
  if (dtype == DType::kInt8Rows) {
    body.template operator()<QuantizedRow<8>>();
  } else if (dtype == DType::kInt4Rows) {
    body.template operator()<QuantizedRow<4>>();
  } else {
    with_float_type(dtype, body);
  }
}

}  // namespace tsg
