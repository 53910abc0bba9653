// The hash functions with which TensorFlow computes ids. Trained tables depend on every bit of the
// results, so these functions must never change.
//
// fingerprint64 computes Fingerprint64 of Google's FarmHash, and sip_hash is SipHash-2-4, by
// Aumasson and Bernstein. Both read words as little-endian.
#pragma once

#include "core/numbers.h"

namespace tsg {

struct Text {
  const uint8_t* bytes;
  int64_t size;

  template <class Word>
  TSG_HOST_DEVICE uint64_t load(int64_t position) const {
    Word value;
    memcpy(&value, bytes + position, sizeof(Word));  // at any alignment
    return value;
  }
  TSG_HOST_DEVICE uint64_t word(int64_t position) const { return load<uint64_t>(position); }
  TSG_HOST_DEVICE uint64_t from_end(int64_t distance) const { return word(size - distance); }
};

namespace hashing {

inline constexpr uint64_t kPrime0 = 0xc3a5c85c97cb3127;
inline constexpr uint64_t kPrime1 = 0xb492b66fbe98f273;
inline constexpr uint64_t kPrime2 = 0x9ae16a3b2f90404f;

struct Pair {
  uint64_t first;
  uint64_t second;
};

TSG_HOST_DEVICE inline uint64_t rotate_right(uint64_t value, int bits) {
  return value >> bits | value << (64 - bits);
}

TSG_HOST_DEVICE inline uint64_t fold(uint64_t value) {
  return value ^ value >> 47;
}

TSG_HOST_DEVICE inline uint64_t merge(Pair pair, uint64_t factor) {
  return fold((pair.second ^ fold((pair.first ^ pair.second) * factor)) * factor) * factor;
}

TSG_HOST_DEVICE inline Pair mix(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e) {
  return {rotate_right(a + b, 43) + rotate_right(c, 30) + d, a + rotate_right(b + e, 18) + c};
}

TSG_HOST_DEVICE inline uint64_t of_two_words(uint64_t first, uint64_t last, uint64_t size) {
  const uint64_t factor = kPrime2 + 2 * size;
  const uint64_t head = first + kPrime2;
  return merge({rotate_right(last, 37) * factor + head, (rotate_right(head, 25) + last) * factor},
               factor);
}

TSG_HOST_DEVICE inline uint64_t up_to_16_bytes(Text text) {
  const int64_t size = text.size;
  const uint64_t factor = kPrime2 + 2 * size;
  if (size >= 8) {
    return of_two_words(text.word(0), text.from_end(8), size);
  }
  if (size >= 4) {
    return merge({size + 8 * text.load<uint32_t>(0), text.load<uint32_t>(size - 4)}, factor);
  }
  if (size == 0) {
    return kPrime2;
  }
  const uint64_t head = text.bytes[0] + 256U * text.bytes[size / 2];
  const uint64_t tail = size + 4 * uint64_t{text.bytes[size - 1]};
  return fold(head * kPrime2 ^ tail * kPrime0) * kPrime2;
}

TSG_HOST_DEVICE inline uint64_t up_to_64_bytes(Text text) {
  const uint64_t factor = kPrime2 + 2 * text.size;
  const uint64_t head = text.word(0) * (text.size <= 32 ? kPrime1 : kPrime2);
  const Pair outer =
      mix(head, text.word(8), text.from_end(8) * factor, text.from_end(16) * kPrime2, kPrime2);
  const uint64_t merged = merge(outer, factor);
  if (text.size <= 32) {
    return merged;
  }
  return merge(
      mix(text.word(16) * factor, text.word(24), (outer.first + text.from_end(32)) * factor,
          (merged + text.from_end(24)) * factor, head),
      factor);
}

// The state for text of more than 64 bytes, which is taken in blocks of that size.
struct LongHash {
  Text text;
  uint64_t x;
  uint64_t y;
  uint64_t z;
  Pair v;
  Pair w;

  TSG_HOST_DEVICE Pair half_block(int64_t at, uint64_t a, uint64_t b) const {
    a += text.word(at);
    const uint64_t sum = a + text.word(at + 8) + text.word(at + 16);
    const uint64_t last = text.word(at + 24);
    return {sum + last, rotate_right(a + b + last, 21) + rotate_right(sum, 44) + a};
  }

  TSG_HOST_DEVICE void take_block(int64_t at, uint64_t factor, uint64_t weight) {
    const uint64_t next_z =
        rotate_right(x + y + v.first + text.word(at + 8), 37) * factor ^ w.second * weight;
    y = rotate_right(y + v.second + text.word(at + 48), 42) * factor + v.first * weight +
        text.word(at + 40);
    x = rotate_right(z + w.first, 33) * factor;
    z = next_z;
    v = half_block(at, v.second * factor, z + w.first);
    w = half_block(at + 32, x + w.second, y + text.word(at + 16));
  }
};

TSG_HOST_DEVICE inline uint64_t over_64_bytes(Text text) {
  const uint64_t y = 81 * kPrime1 + 113;
  LongHash hash{text, 81 * kPrime2 + text.word(0), y, fold(y * kPrime2 + 113) * kPrime2, {}, {}};
  for (int64_t at = 0; at < text.size - 64; at += 64) {
    hash.take_block(at, kPrime1, 1);
  }
  const uint64_t factor = kPrime1 + 2 * (hash.z % 256);
  hash.w.first += (text.size - 1) % 64;
  hash.v.first += hash.w.first;
  hash.w.first += hash.v.first;
  hash.take_block(text.size - 64, factor, 9);
  return merge({merge({hash.v.first, hash.w.first}, factor) + fold(hash.y) * kPrime0 + hash.z,
                merge({hash.v.second, hash.w.second}, factor) + hash.x},
               factor);
}

struct SipState {
  uint64_t a, b, c, d;

  TSG_HOST_DEVICE void stir(int rounds) {
    for (int i = 0; i < rounds; ++i) {
      a += b;
      c += d;
      b = rotate_right(b, 64 - 13) ^ a;
      d = rotate_right(d, 64 - 16) ^ c;
      a = rotate_right(a, 32) + d;
      c += b;
      b = rotate_right(b, 64 - 17) ^ c;
      d = rotate_right(d, 64 - 21) ^ a;
      c = rotate_right(c, 32);
    }
  }

  TSG_HOST_DEVICE void take(uint64_t word) {
    d ^= word;
    stir(2);
    a ^= word;
  }
};

}  // namespace hashing

TSG_HOST_DEVICE inline uint64_t fingerprint64(Text text) {
  if (text.size <= 16) {
    return hashing::up_to_16_bytes(text);
  }
  return text.size <= 64 ? hashing::up_to_64_bytes(text) : hashing::over_64_bytes(text);
}

TSG_HOST_DEVICE inline uint64_t sip_hash(Text text, hashing::Pair key) {
  hashing::SipState state{key.first ^ 0x736f6d6570736575, key.second ^ 0x646f72616e646f6d,
                          key.first ^ 0x6c7967656e657261, key.second ^ 0x7465646279746573};
  int64_t at = 0;
  for (; at + 8 <= text.size; at += 8) {
    state.take(text.word(at));
  }
  uint64_t last = static_cast<uint64_t>(text.size) << 56;
  for (int shift = 0; at < text.size; ++at, shift += 8) {
    last |= uint64_t{text.bytes[at]} << shift;
  }
  state.take(last);
  state.c ^= 0xff;
  state.stir(4);
  return state.a ^ state.b ^ state.c ^ state.d;
}

// Combines `hash` with one more value, as a feature cross does for each of its members.
TSG_HOST_DEVICE inline uint64_t extend_hash(uint64_t hash, uint64_t value) {
  using hashing::fold;
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  return fold(fold((hash ^ kFactor ^ fold(value * kFactor) * kFactor) * kFactor) * kFactor);
}

}  // namespace tsg
