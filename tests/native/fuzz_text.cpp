// Feeds arbitrary text to the line splitter, the number and time parsers and the encoder, in
// buffers of the exact size. Each result is compared with the C library's, or with a plain reading.
#include <cmath>
#include <ctime>

#include "core/line_splitter.h"
#include "features/cell_keys.h"
#include "features/encoder.h"
#include "fuzz.h"

namespace tsg::fuzz {
namespace {

using Bytes = std::vector<uint8_t>;
using Strings = std::vector<std::string>;

Bytes bytes_of(const std::string& text) {
  return {text.begin(), text.end()};
}

Text view(const Bytes& bytes) {
  return {bytes.data(), std::ssize(bytes)};
}

Strings pieces(const std::string& text, char separator) {
  Strings found(1);
  for (const char byte : text) {
    if (byte == separator) {
      found.emplace_back();
    } else {
      found.back() += byte;
    }
  }
  return found;
}

std::string stripped(const std::string& text) {
  const char* spaces = " \t\n\v\f\r";
  const size_t first = text.find_first_not_of(spaces);
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(spaces) + 1 - first);
}

Strings lines_of(const std::string& text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\n' || i == 0 || text[i - 1] != '\r') {
      plain += text[i] == '\r' ? '\n' : text[i];
    }
  }
  Strings lines = pieces(plain, '\n');
  lines.pop_back();
  return lines;
}

}  // namespace

void fuzz_lines(Input& input) {
  const char separator = ",\t;|"[input.below(4)];
  const int64_t columns = 1 + input.below(4);
  const bool keeps_empty_rows = input.below(2) == 0;
  const std::string text = input.rest() + "\n";
  Bytes bytes = bytes_of(text);
  LineSplitter splitter(bytes.data(), std::ssize(bytes), separator, columns, keeps_empty_rows);
  const int64_t ends = splitter.count_cell_ends();
  Numbers splits(ends + 1), lines(ends / columns);
  const int64_t bad_cells = splitter.split(splits.data(), lines.data());

  int64_t row = 0, line = 0;
  for (const std::string& each : lines_of(text)) {
    const Strings cells = pieces(each, separator);
    const bool is_whole = std::ssize(cells) == columns;
    const bool is_blank = each.find_first_not_of(std::string(" \t\x1a") + separator) == each.npos;
    if (!is_blank && !is_whole) {
      expect(bad_cells == std::ssize(cells) && splitter.num_lines == line);
      return;
    }
    if (!is_blank || (is_whole && keeps_empty_rows && columns > 1)) {
      expect(row < splitter.num_rows && lines.at(row) == line);
      for (int64_t i = 0, at = row * columns; i < columns; ++i, ++at) {
        const std::string cell(bytes.begin() + splits.at(at), bytes.begin() + splits.at(at + 1));
        expect(stripped(cell) == (is_blank ? "" : stripped(cells[i])));
      }
      ++row;
    }
    ++line;
  }
  expect(bad_cells == 0 && splitter.num_rows == row && splitter.num_lines == line);
}

void fuzz_number(Input& input) {
  const std::string text = input.rest();
  const double ours = NumberReader(view(bytes_of(text))).read('.');
  char* end = nullptr;
  const double theirs = std::strtod(text.c_str(), &end);
  const bool is_decimal = !text.empty() && end == text.c_str() + text.size() &&
                          text.find_first_not_of("0123456789+-.eE") == text.npos;
  expect(std::isnan(ours) != is_decimal);
  if (is_decimal && std::fabs(theirs) > 1e-290 && std::fabs(theirs) < 1e300) {
    expect(std::fabs(ours - theirs) <= 1e-14 * std::fabs(theirs));
  }
}

void fuzz_time(Input& input) {
  const std::string text = input.rest();
  int64_t seconds = 0;
  if (!IsoTimeReader(view(bytes_of(text))).read(seconds)) {
    const double number = NumberReader(view(bytes_of(text))).read('.');
    const bool is_unix = std::fabs(number) < cell::kFarSeconds;
    expect(is_unix == (cell::read_time(TimePart::kDay, view(bytes_of(text))).bits <= 31 &&
                       cell::read_time(TimePart::kDay, view(bytes_of(text))).bits >= 1));
    seconds = is_unix ? static_cast<int64_t>(number) : 0;
  } else if (text[4] == '-') {
    std::tm whole{};
    const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S%z", &whole);
    const int64_t ahead = whole.tm_gmtoff;
    if (rest != nullptr && *rest == '\0' && whole.tm_sec < 60) {
      expect(seconds == timegm(&whole) - ahead);
    }
  }
  std::tm parts{};
  const std::time_t time = seconds;
  gmtime_r(&time, &parts);
  expect(calendar::part_of(seconds, TimePart::kHour) == parts.tm_hour);
  expect(calendar::part_of(seconds, TimePart::kWeekday) == (parts.tm_wday + 6) % 7);
  expect(calendar::part_of(seconds, TimePart::kDay) == parts.tm_mday);
  expect(calendar::part_of(seconds, TimePart::kMonth) == parts.tm_mon + 1);
}

// One column as a feature of any kind, and its cross with itself. A cell that is one value must
// have the id that the plain parser gives, whichever of the encoder's loops took it.
void fuzz_encoder(Input& input) {
  constexpr FeatureKind kKinds[] = {FeatureKind::kCategory, FeatureKind::kScale,
                                    FeatureKind::kBuckets, FeatureKind::kTime, FeatureKind::kPairs};
  const double fitted[] = {3};
  const int64_t bins = 1 + input.below(250);
  Feature feature{.kind = kKinds[input.below(5)], .key = 7, .column = 0, .cells = {}};
  feature.is_crossed = input.below(2) == 0;
  feature.is_verbatim = input.below(2) == 0;
  feature.point = input.below(2) == 0 ? '.' : ',';
  feature.fitted = fitted;
  feature.num_fitted = 1;
  if (feature.kind == FeatureKind::kCategory) {
    feature.separator_size = static_cast<int>(input.below(3));
    feature.separator[0] = feature.separator[1] = '^';
    feature.last = feature.separator_size * input.below(3);
  }
  const bool has_bad_split = input.below(16) == 0;
  const int64_t bad_split = input.number();
  const Strings cells = pieces(input.rest(), '\n');
  std::string joined;
  Numbers bounds{0};
  for (const std::string& cell : cells) {
    bounds.push_back(std::ssize(joined += cell));
  }
  bounds[cells.size() / 2] = has_bad_split ? bad_split : bounds[cells.size() / 2];
  const Bytes bytes = bytes_of(joined);
  feature.cells = {bytes.data(), std::ssize(bytes), Indices(bounds.data(), std::ssize(bounds))};
  std::vector<Feature> features{feature};
  if (feature.is_crossed) {
    features.push_back({.kind = FeatureKind::kCross, .cells = {}, .num_members = 2});
  }

  const Encoder encoder(kContext, features, std::ssize(cells), bins);
  Numbers splits(cells.size() * features.size() + 1);
  Numbers ids(encoder.count(splits.data()));
  Floats weights(ids.size());
  encoder.write(splits.data(), ids.data(), weights.data());
  if (encoder.verdict().fault != CellFault::kNone) {
    return;
  }
  expect(std::all_of(ids.begin(), ids.end(), [&](int64_t id) { return id >= 0 && id < bins; }));
  const bool has_values = feature.kind != FeatureKind::kPairs && feature.separator_size == 0;
  for (size_t row = 0; has_values && !has_bad_split && row < cells.size(); ++row) {
    if (const Bytes cell = bytes_of(stripped(cells[row])); !cell::is_marked_list(view(cell))) {
      const cell::Key key = cell::read_value(feature, view(cell));
      const auto id = static_cast<int64_t>(extend_hash(feature.key, key.bits) % bins);
      expect(key.fault == CellFault::kNone && ids.at(splits[row * features.size()]) == id);
    }
  }
}

}  // namespace tsg::fuzz
