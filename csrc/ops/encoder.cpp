// The encoder's op: from columns of cells to ids.
#include "features/encoder.h"

#include <iomanip>

#include "core/limits.h"
#include "device/device.h"
#include "ops/encoder_plan.h"
#include "ops/register.h"

namespace tsg {
namespace {

// Quotes the start of a cell for an error message, and escapes the bytes that are not printable
// ASCII.
std::string shown_cell(const Call& call, const Cells& cells, int64_t row) {
  constexpr int64_t kMostShown = 200;
  const int64_t at = cells.first + row * cells.step;
  if (!cells.splits.present()) {
    return join("'", read_value(call, cells.integers + at), "'");
  }
  const std::vector<int64_t> bounds = download(call, cells.splits.part(at, at + 2));
  std::string bytes(smaller(bounds[1] - bounds[0], kMostShown), ' ');
  copy_to_host(call, bytes.data(), cells.bytes + bounds[0], std::ssize(bytes));
  bytes.erase(bytes.find_last_not_of(" \t\r\n") + 1);
  std::ostringstream shown;
  for (const uint8_t byte : bytes.erase(0, bytes.find_first_not_of(" \t\r\n"))) {
    if (byte >= ' ' && byte <= '~') {
      shown << static_cast<char>(byte);
    } else {
      shown << "\\x" << std::hex << std::setw(2) << std::setfill('0') << int{byte};
    }
  }
  return join("'", shown.str(), bounds[1] - bounds[0] > kMostShown ? "'..." : "'");
}

std::string cure_for(CellFault fault, const Feature& feature, const std::string& shown) {
  switch (fault) {
    case CellFault::kTooLong:
      return join("a cell may have at most ", kMaxCellBytes, " bytes");
    case CellFault::kMayBeGrouped:
      return "its point may mark thousands. If it does not, pass --decimal .";
    case CellFault::kNotTime:
      return "must be a time in ISO 8601, such as 2024-01-31T10:15:00Z, or Unix seconds";
    case CellFault::kFarTime:
      return "as Unix seconds that is past the year 5000. Divide milliseconds by 1000";
    case CellFault::kNotPair:
      return "each token must be index, index:number or field:index:number, with a finite number";
    default:
      break;
  }
  if (feature.point == '.' && shown.find(',') != std::string::npos) {
    return "must be a plain number, such as 1234.5. For 1234,5 pass decimal=',' (--decimal ,). If "
           "the comma marks thousands, save the file without them";
  }
  return join("must be a plain number, such as 1234", feature.point,
              "5, or be empty. Otherwise read the column as a category");
}

class EncoderCall {
 public:
  EncoderCall(const std::string& plan, const Tensors& values)
      : plan_(parse_encoder_plan(plan)), features_(plan_->features), call_("values", values[0]) {}

  void read_cells(const Tensors& values, const std::vector<OptionalTensor>& splits,
                  const std::vector<int64_t>& positions, int64_t cells_a_row) {
    const size_t num_columns = plan_->columns.size();
    require_length("row_splits", splits.size(), values.size());
    if (values.size() != 1) {
      require_length("values", values.size(), num_columns);
    }
    if (!positions.empty()) {
      require_length("positions", positions.size(), num_columns);
    }
    require(cells_a_row >= 1, "cells_a_row is ", cells_a_row, ", but must be at least 1");
    std::vector<Cells> sources;
    sources.reserve(values.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      sources.push_back(read_source(i, values[i], splits[i], cells_a_row));
    }
    for (Feature& feature : features_) {
      if (const int64_t column = feature.column; column >= 0) {
        const bool is_packed = values.size() == 1;
        feature.cells = sources[is_packed ? 0 : column];
        feature.cells.first = !positions.empty() ? positions[column] : is_packed ? column : 0;
        require_count("a column's position in its row", feature.cells.first, cells_a_row - 1);
      }
    }
    require_count("the rows times the features", rows_ * std::ssize(features_), kMaxIds);
  }

  void read_fitted(const Tensors& fitted) {
    int64_t count = 0;
    for (Feature& feature : features_) {
      const bool is_scale = feature.kind == FeatureKind::kScale;
      if (!is_scale && feature.kind != FeatureKind::kBuckets) {
        continue;
      }
      if (const Name name("fitted", count); count < std::ssize(fitted)) {
        const Tensor values = call_.contiguous(name, fitted[count]);
        require_type(name, values, ScalarType::Double);
        require_dims(name, values, 1);
        require(!is_scale || values.numel() == 1, name, " has ", values.numel(),
                " medians, but must have 1");
        feature.fitted = static_cast<const double*>(values.const_data_ptr());
        feature.num_fitted = values.numel();
      }
      ++count;
    }
    // AOTInductor drops an empty list argument, so a list of one empty tensor also counts as empty.
    const bool is_stand_in = count == 0 && fitted.size() == 1 && fitted[0].numel() == 0;
    require_length("fitted", is_stand_in ? 0 : fitted.size(), count);
  }

  std::tuple<Tensor, Tensor, Tensor> run(bool omits_even_splits) {
    const Encoder encoder(call_, features_, rows_, plan_->num_bins);
    const int64_t bags = rows_ * std::ssize(features_);
    if (omits_even_splits && !plan_->has_separators && !plan_->has_pairs) {
      const Tensor ids = call_.empty({bags}, ScalarType::Long);
      encoder.write(nullptr, static_cast<int64_t*>(ids.mutable_data_ptr()), nullptr);
      if (const Encoder::Verdict verdict = encoder.verdict(); !verdict.has_lists) {
        raise(verdict);
        return {ids, call_.empty({0}, ScalarType::Long), call_.empty({0}, ScalarType::Float)};
      }
    }
    const Tensor splits = call_.empty({bags + 1}, ScalarType::Long);
    auto* bounds = static_cast<int64_t*>(splits.mutable_data_ptr());
    const int64_t total = encoder.count(bounds);
    require(total <= kMaxIds, "the rows have ", total, " ids, which is past the limit of ", kMaxIds,
            " for one call; use smaller batches, or keep only the last items of the lists");
    const Tensor ids = call_.empty({total}, ScalarType::Long);
    const Tensor weights = call_.empty({plan_->has_pairs ? total : 0}, ScalarType::Float);
    encoder.write(bounds, static_cast<int64_t*>(ids.mutable_data_ptr()),
                  plan_->has_pairs ? static_cast<float*>(weights.mutable_data_ptr()) : nullptr);
    raise(encoder.verdict());
    return {ids, splits, weights};
  }

 private:
  Cells read_source(int64_t i, const Tensor& values, const OptionalTensor& splits,
                    int64_t cells_a_row) {
    const Name name("values", i);
    const void* data = call_.contiguous(name, values).const_data_ptr();
    require_type(name, values, splits ? ScalarType::Byte : ScalarType::Long);
    require_dims(name, values, 1);
    Cells cells{.splits = {}, .step = cells_a_row};
    int64_t count = values.numel();
    if (splits) {
      cells.bytes = static_cast<const uint8_t*>(data);
      cells.num_bytes = count;
      cells.splits = call_.index_vector({"row_splits", i}, *splits);
      count = cells.splits.size - 1;
      require(count >= 0, Name("row_splits", i), " is empty, but must have one split at least");
    } else {
      cells.integers = static_cast<const int64_t*>(data);
    }
    require(count % cells_a_row == 0, "there are ", count, " cells, but each example has ",
            cells_a_row, " columns");
    require(i == 0 || count / cells_a_row == rows_, "column ", plan_->columns[i], " has ",
            count / cells_a_row, " rows, but column ", plan_->columns[0], " has ", rows_);
    rows_ = count / cells_a_row;
    return cells;
  }

  // Throws for the verdict's fault, if any. Python replaces the "row N: " that starts a message
  // with the line of the file, so keep that form.
  void raise(const Encoder::Verdict& verdict) const {
    if (verdict.fault == CellFault::kNone) {
      return;
    }
    const Feature& feature = features_[verdict.feature];
    if (verdict.fault == CellFault::kLargeCross) {
      std::string members;
      for (int m = 0; m < feature.num_members; ++m) {
        members += join(m == 0 ? "" : ", ", plan_->columns[features_[feature.members[m]].column]);
      }
      fail("row ", verdict.row, ": the cross of ", members, " has more than the limit of ",
           kMaxCrossIds, " ids; keep only the last items of its lists");
    }
    const std::string& column = plan_->columns[feature.column];
    require(verdict.fault != CellFault::kUnfitted, "the encoder has not been fitted to column ",
            column, "; call fit, or load a fitted one's state dict");
    require(verdict.fault != CellFault::kBadSplits, "row ", verdict.row, ": the splits of column ",
            column, " descend, or lie outside the ", feature.cells.num_bytes,
            " bytes; pass splits that ascend within the text");
    const std::string shown = shown_cell(call_, feature.cells, verdict.row);
    fail("row ", verdict.row, ": ", column, " is ", shown, ", but ",
         cure_for(verdict.fault, feature, shown));
  }

  std::shared_ptr<const EncoderPlan> plan_;
  std::vector<Feature> features_;
  Call call_;
  int64_t rows_ = 0;
};

std::tuple<Tensor, Tensor, Tensor> encode(const std::string& plan, const Tensors& fitted,
                                          const Tensors& values,
                                          const std::vector<OptionalTensor>& row_splits,
                                          const std::vector<int64_t>& positions,
                                          int64_t cells_a_row, bool omits_even_splits) {
  require(!values.empty(), "values is empty, but must have at least one column");
  EncoderCall call(plan, values);
  call.read_cells(values, row_splits, positions, cells_a_row);
  call.read_fitted(fitted);
  return call.run(omits_even_splits);
}

}  // namespace

TSG_KERNELS(library) {
  implement<encode>(library, "encode");
}

}  // namespace tsg
