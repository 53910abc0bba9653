// Branch-free fast paths for the commonest cells: counts, and ids of 8 to 16 bytes. Each read_*
// function returns 1 if it can handle the cell, and then sets the key that cell_keys.h would give.
#pragma once

#include "features/cell_keys.h"
#include "launch.h"

namespace tsg::cell {

// The cells that one thread reads at a time.
inline constexpr int kLanes = Team::kSize == 1 ? 64 : 1;

inline constexpr uint64_t kOnes = 0x0101010101010101;  // a 1 in each byte

// Computes `flag ? a : b` by arithmetic, because the compiler would turn the ternary into a branch.
TSG_HOST_DEVICE inline uint64_t choose(uint64_t flag, uint64_t a, uint64_t b) {
  return b ^ ((a ^ b) & (0 - flag));
}

TSG_HOST_DEVICE inline uint64_t key_of_count(double count, uint64_t is_missing, double median) {
  return choose(is_missing, key_of_scale(kMissingNumber, median), key_of_scale(count, median));
}

TSG_HOST_DEVICE inline uint64_t read_integer(int64_t integer, double median, uint64_t& key) {
  constexpr uint64_t kLargest = 999'999'999'999'999;  // up to here, text gives the same key
  const uint64_t is_null = integer == kNullInteger;
  key = key_of_count(static_cast<double>(integer), is_null, median);
  return is_null | uint64_t{static_cast<uint64_t>(integer) + kLargest <= 2 * kLargest};
}

// Holds the first 8 and the last 8 bytes of each cell. For a cell shorter than 8 bytes, they
// include some of its neighbours' bytes.
class Words {
 public:
  // Loads the cell [begin, end) into lane `i`, without the final space that the line splitter
  // leaves. A cell within 8 bytes of either end of the text is left to the general path.
  TSG_HOST_DEVICE void load(int i, Text text, int64_t begin, int64_t end) {
    if (begin < 8 || begin > end || end > text.size - 8) {
      firsts_[i] = lasts_[i] = 0;
      sizes_[i] = kUnread;
      return;
    }
    end -= int64_t{end > begin} & int64_t{text.bytes[end - 1] == ' '};
    firsts_[i] = text.word(begin);
    lasts_[i] = text.word(end - 8);
    sizes_[i] = end - begin;
  }

  // Handles an empty cell, or a cell of 8 to 16 bytes that all come after '.' in ASCII. Such a cell
  // has no other spelling, needs no trimming, and is not a list.
  TSG_HOST_DEVICE uint64_t read_long_category(int i, uint64_t& key) const {
    const uint64_t size = sizes_[i];
    const uint64_t low = has_low_bytes(firsts_[i]) | has_low_bytes(lasts_[i]);
    key = choose(size == 0, hashing::kPrime2, hashing::of_two_words(firsts_[i], lasts_[i], size));
    return uint64_t{size == 0} | (uint64_t{low == 0} & uint64_t{size - 8 <= 8});
  }

  // Handles an empty cell, or a cell of up to 8 digits. The digits are combined within the word, in
  // pairs, fours and eights.
  TSG_HOST_DEVICE uint64_t read_short_count(int i, double median, uint64_t& key) const {
    const uint64_t fits = sizes_[i] <= 8;
    const uint64_t half = 4 * choose(fits, sizes_[i], 0);
    uint64_t digits = (lasts_[i] ^ kOnes * '0') & ~(UINT64_MAX >> half >> half);
    const uint64_t others = (digits | (digits + kOnes * (0x80 - 10))) & kOnes << 7;
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
    digits = (digits * 10000 + (digits >> 32)) & 0xffffffff;
    key = key_of_count(as_double(digits), half == 0, median);
    return fits & uint64_t{others == 0};
  }

 private:
  static constexpr uint64_t kUnread = 17;  // a size that both read_* functions reject

  TSG_HOST_DEVICE static uint64_t has_low_bytes(uint64_t word) {
    return (word - kOnes * ('.' + 1)) & ~word & kOnes << 7;
  }

  // Converts a count below 2^52 by putting it into the mantissa of 2^52, because AVX2 cannot
  // convert 64-bit integers.
  TSG_HOST_DEVICE static double as_double(uint64_t count) {
    constexpr double kPower = 4503599627370496.0;
    const uint64_t bits = bits_of(kPower) | count;
    double sum = 0;
    memcpy(&sum, &bits, sizeof(sum));
    return sum - kPower;
  }

  uint64_t firsts_[kLanes];
  uint64_t lasts_[kLanes];
  uint64_t sizes_[kLanes];
};

}  // namespace tsg::cell
