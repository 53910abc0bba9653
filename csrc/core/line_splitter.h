// Cuts delimited text that has no quotes into cells, in place, on the host.
//
// Each separator becomes a space, and each cell runs up to the start of the next. The encoder trims
// its cells, so it can read the result without a copy.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tsg {

class LineSplitter {
 public:
  // `text` holds whole lines, which end in LF, CR or both. A row of nothing but separators is left
  // out like a blank line, unless `keeps_empty_rows`.
  LineSplitter(uint8_t* text, int64_t size, uint8_t separator, int64_t columns,
               bool keeps_empty_rows)
      : text_(text),
        size_(size),
        separator_(separator),
        columns_(columns),
        keeps_empty_rows_(keeps_empty_rows && columns > 1) {}

  // Counts the separators and line ends, which gives an upper bound on the number of cells.
  int64_t count_cell_ends() const {
    int64_t count = 0;
    for (int64_t begin = 0; begin < size_; begin += kRound) {
      uint8_t own = 0;  // one byte, so that the loop vectorises widely
      for (int64_t i = begin, end = begin + kRound < size_ ? begin + kRound : size_; i < end; ++i) {
        own += (text_[i] == separator_) | (text_[i] == '\n') | (text_[i] == '\r');
      }
      count += own;
    }
    return count;
  }

  // Writes the cells' offsets to `splits`, which needs room for `count_cell_ends() + 1` values.
  // Writes the number of lines before each row to `lines`, which needs room for `count_cell_ends()
  // / columns`. Stops at a line with the wrong number of cells and returns that number, or returns
  // 0 if there is no such line.
  int64_t split(int64_t* splits, int64_t* lines) {
    int64_t* row = splits;
    int64_t* last = splits;
    *splits = 0;
    for (int64_t begin = 0; begin < size_; begin += kChunk) {
      Marks marks = begin + kChunk <= size_ ? take_chunk(begin) : take_bytes(begin, size_);
      for (; marks.cell_ends != 0; marks.cell_ends &= marks.cell_ends - 1) {
        const int bit = std::countr_zero(marks.cell_ends);
        *++last = begin + bit + 1;
        if ((marks.line_ends >> bit & 1) == 0) {
          continue;
        }
        const int64_t end = begin + bit;
        const bool follows_return = end > 0 && text_[end] == '\n' && text_[end - 1] == '\r';
        const bool is_whole = last - row == columns_;
        if (follows_return || (clear_if_blank(*row, end) && !(is_whole && keeps_empty_rows_))) {
          *row = *last;
          last = row;
        } else if (is_whole) {
          lines[num_rows++] = num_lines;
          row = last;
        } else {
          return last - row;
        }
        num_lines += follows_return ? 0 : 1;
      }
    }
    return 0;
  }

  int64_t num_rows = 0;
  int64_t num_lines = 0;

 private:
  static constexpr int64_t kChunk = 64;
  static constexpr int64_t kRound = 240;
  static constexpr uint8_t kEndOfFile = 0x1a;  // old Windows programs append it

  // A bit for each byte of a chunk.
  struct Marks {
    uint64_t cell_ends = 0;
    uint64_t line_ends = 0;
  };

  Marks take_bytes(int64_t begin, int64_t end) {
    Marks marks;
    for (int64_t i = begin; i < end; ++i) {
      const bool ends_line = text_[i] == '\n' || text_[i] == '\r';
      const bool separates = !ends_line && text_[i] == separator_;
      marks.line_ends |= uint64_t{ends_line} << (i - begin);
      marks.cell_ends |= uint64_t{ends_line || separates} << (i - begin);
      text_[i] = separates ? ' ' : text_[i];
    }
    return marks;
  }

  Marks take_chunk(int64_t begin) {
#ifdef __SSE2__
    Marks marks;
    const auto all = [](uint8_t byte) { return _mm_set1_epi8(static_cast<char>(byte)); };
    for (int i = 0; i < kChunk; i += 16) {
      auto* place = reinterpret_cast<__m128i*>(text_ + begin + i);
      const __m128i bytes = _mm_loadu_si128(place);
      const __m128i ends =
          _mm_or_si128(_mm_cmpeq_epi8(bytes, all('\n')), _mm_cmpeq_epi8(bytes, all('\r')));
      const __m128i separates = _mm_andnot_si128(ends, _mm_cmpeq_epi8(bytes, all(separator_)));
      marks.line_ends |= uint64_t(_mm_movemask_epi8(ends)) << i;
      marks.cell_ends |= uint64_t(_mm_movemask_epi8(_mm_or_si128(ends, separates))) << i;
      _mm_storeu_si128(place,
                       _mm_xor_si128(bytes, _mm_and_si128(separates, all(separator_ ^ ' '))));
    }
    return marks;
#else
    return take_bytes(begin, begin + kChunk);
#endif
  }

  // Returns whether the line is blank, and if so overwrites it with spaces. A blank line becomes
  // part of the preceding cell, so it must hold only bytes that the encoder trims.
  bool clear_if_blank(int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (text_[i] != ' ' && text_[i] != '\t' && text_[i] != kEndOfFile) {
        return false;
      }
    }
    std::memset(text_ + begin, ' ', end - begin);
    return true;
  }

  uint8_t* text_;
  int64_t size_;
  uint8_t separator_;
  int64_t columns_;
  bool keeps_empty_rows_;
};

}  // namespace tsg
