#include "ragged/ragged.h"

#include <cmath>

#include "launch.h"

namespace tsg {
namespace {

// A team takes kColumns columns of one row, and shares out the row's values.
template <int kColumns>
struct Strip {
  int64_t row;
  int64_t first_column;
  Stride positions;
  bool is_empty;

  template <class T>
  TSG_HOST_DEVICE T* in(const Matrix& matrix, int64_t i) const {
    return matrix.row<T>(i) + first_column;
  }
};

// The columns [first, first + count * kColumns) of every row.
template <int kColumns>
struct Strips {
  Indices splits;
  int64_t first;
  int64_t count;

  int64_t size() const { return (splits.size - 1) * count; }
  int64_t work(const Matrix& values) const { return values.rows * count * (kColumns + 3); }

  TSG_HOST_DEVICE Strip<kColumns> operator()(int64_t i, const Team& team) const {
    const int64_t row = count == 1 ? i : i / count;
    const int64_t begin = splits[row];
    const int64_t end = splits[row + 1];
    return {row, first + (i - row * count) * kColumns, team.share(begin, end), begin == end};
  }
};

// Calls `body.operator()<T>(strips)` twice: for strips as wide as a vector, and then for the
// columns left over.
template <class T, class Body>
void with_strips_of(const Matrix& values, Indices splits, const Body& body) {
  constexpr int kWide = 8;
  const int64_t left_over = values.width % kWide;
  body.template operator()<T>(Strips<kWide>{splits, 0, values.width / kWide});
  body.template operator()<T>(Strips<1>{splits, values.width - left_over, left_over});
}

template <class Body>
void with_strips(const Matrix& values, Indices splits, const Body& body) {
  with_float_type(values.dtype, [&]<class T>() { with_strips_of<T>(values, splits, body); });
}

struct MaxOrNan {
  template <class S>
  TSG_HOST_DEVICE S operator()(S a, S b) const {
    return b > a || std::isnan(b) ? b : a;
  }
};

template <class T, int kColumns>
TSG_HOST_DEVICE void find_maxima(const Matrix& values, const Strip<kColumns>& strip,
                                 const Team& team, Sum<T>* maxima, Sum<T> sign = 1) {
  for (int c = 0; c < kColumns; ++c) {
    maxima[c] = -INFINITY;
  }
  for (const int64_t j : strip.positions) {
    const T* value = strip.template in<T>(values, j);
    TSG_EACH_LANE
    for (int c = 0; c < kColumns; ++c) {
      maxima[c] = MaxOrNan{}(maxima[c], sign * Sum<T>(value[c]));
    }
  }
  for (int c = 0; c < kColumns; ++c) {
    maxima[c] = team.reduce(maxima[c], MaxOrNan{});
  }
}

template <class T, int kColumns>
void max_as(const Context& context, const Matrix& values, Strips<kColumns> strips, Sum<T> sign,
            const Matrix& out) {
  for_each_row(
      context, strips.size(), strips.work(values), [=] TSG_HOST_DEVICE(int64_t i, Team team) {
        const auto strip = strips(i, team);
        Sum<T> maxima[kColumns];
        find_maxima<T>(values, strip, team, maxima, sign);
        for (int c = 0; team.leads() && c < kColumns; ++c) {
          strip.template in<T>(out, strip.row)[c] = T(strip.is_empty ? 0 : sign * maxima[c]);
        }
      });
}

// `flip` is 0 to find maxima, and -1 to find minima: flipping all bits reverses the order of
// integers.
void integer_extremes(const Context& context, const Matrix& values, Strips<1> strips, int64_t flip,
                      const Matrix& out) {
  for_each_row(context, strips.size(), strips.work(values),
               [=] TSG_HOST_DEVICE(int64_t i, Team team) {
                 const auto strip = strips(i, team);
                 int64_t best = INT64_MIN;
                 for (const int64_t j : strip.positions) {
                   best = larger(best, *strip.in<int64_t>(values, j) ^ flip);
                 }
                 best = team.reduce(best, [](int64_t a, int64_t b) { return larger(a, b); });
                 if (team.leads()) {
                   *strip.in<int64_t>(out, strip.row) = strip.is_empty ? 0 : best ^ flip;
                 }
               });
}

// Floats are added up as doubles, as torch does on a CPU. Integers wrap around.
template <class T, int kColumns>
void cumsum_as(const Context& context, const Matrix& values, Strips<kColumns> strips, bool reverse,
               const Matrix& out) {
  using Value = std::conditional_t<std::is_integral_v<T>, T, Sum<T>>;
  using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
  for_each_row(
      context, strips.size(), strips.work(values), [=] TSG_HOST_DEVICE(int64_t i, Team team) {
        const auto strip = strips(i, team);
        const int64_t begin = strips.splits[strip.row];
        const int64_t end = strips.splits[strip.row + 1];
        Total totals[kColumns] = {};
        for (int64_t first = begin; first < end; first += Team::kSize) {
          const bool is_inside = Team::kSize == 1 || first + team.lane < end;
          const int64_t j = reverse ? begin + end - 1 - first - team.lane : first + team.lane;
          TSG_EACH_LANE
          for (int c = 0; c < kColumns; ++c) {
            const Total value = is_inside ? Value(strip.template in<T>(values, j)[c]) : 0;
            const Total sum = team.running_sum(value, totals[c]);
            if (is_inside) {
              strip.template in<T>(out, j)[c] = T(Value(sum));
            }
          }
        }
      });
}

template <class T, int kColumns>
void max_gradient_as(const Context& context, const Matrix& grad, const Matrix& values,
                     Strips<kColumns> strips, const Matrix& out) {
  using S = Sum<T>;
  for_each_row(
      context, strips.size(), strips.work(values), [=] TSG_HOST_DEVICE(int64_t i, Team team) {
        const auto strip = strips(i, team);
        S maxima[kColumns];
        find_maxima<T>(values, strip, team, maxima);
        for (int c = 0; c < kColumns; ++c) {
          const auto wins = [&](int64_t j) {
            const auto value = S(strip.template in<T>(values, j)[c]);
            return value == maxima[c] || std::isnan(value);
          };
          int64_t winners = 0;
          for (const int64_t j : strip.positions) {
            winners += wins(j) ? 1 : 0;
          }
          const S share = S(strip.template in<T>(grad, strip.row)[c]) / S(team.sum(winners));
          for (const int64_t j : strip.positions) {
            strip.template in<T>(out, j)[c] = T(wins(j) ? share : 0);
          }
        }
      });
}

template <class T, int kColumns>
void softmax_as(const Context& context, const Matrix& values, Strips<kColumns> strips,
                const Matrix& out) {
  using S = Sum<T>;
  const int64_t work = 4 * strips.work(values);
  for_each_row(context, strips.size(), work, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const auto strip = strips(i, team);
    S maxima[kColumns];
    find_maxima<T>(values, strip, team, maxima);
    double totals[kColumns] = {};
    for (const int64_t j : strip.positions) {
      for (int c = 0; c < kColumns; ++c) {
        const S power = std::exp(S(strip.template in<T>(values, j)[c]) - maxima[c]);
        strip.template in<T>(out, j)[c] = T(power);
        totals[c] += power;
      }
    }
    S scales[kColumns];
    for (int c = 0; c < kColumns; ++c) {
      scales[c] = static_cast<S>(1 / team.sum(totals[c]));
    }
    for (const int64_t j : strip.positions) {
      T* result = strip.template in<T>(out, j);
      TSG_EACH_LANE
      for (int c = 0; c < kColumns; ++c) {
        // A 16-bit power was rounded when it was stored, so it is taken again.
        const S power = sizeof(T) == sizeof(S)
                            ? S(result[c])
                            : std::exp(S(strip.template in<T>(values, j)[c]) - maxima[c]);
        result[c] = T(power * scales[c]);
      }
    }
  });
}

template <class T, int kColumns>
void softmax_gradient_as(const Context& context, const Matrix& grad, const Matrix& softmax,
                         Strips<kColumns> strips, const Matrix& out) {
  using S = Sum<T>;
  for_each_row(
      context, strips.size(), strips.work(grad), [=] TSG_HOST_DEVICE(int64_t i, Team team) {
        const auto strip = strips(i, team);
        double totals[kColumns] = {};
        for (const int64_t j : strip.positions) {
          TSG_EACH_LANE
          for (int c = 0; c < kColumns; ++c) {
            totals[c] +=
                S(strip.template in<T>(grad, j)[c]) * S(strip.template in<T>(softmax, j)[c]);
          }
        }
        S dots[kColumns];
        for (int c = 0; c < kColumns; ++c) {
          dots[c] = static_cast<S>(team.sum(totals[c]));
        }
        for (const int64_t j : strip.positions) {
          TSG_EACH_LANE
          for (int c = 0; c < kColumns; ++c) {
            const S centred = S(strip.template in<T>(grad, j)[c]) - dots[c];
            strip.template in<T>(out, j)[c] = T(S(strip.template in<T>(softmax, j)[c]) * centred);
          }
        }
      });
}

}  // namespace

void ragged_extremes(const Context& context, const Matrix& values, Indices splits, bool smallest,
                     const Matrix& out) {
  if (values.dtype == DType::kOther) {
    return integer_extremes(context, values, {splits, 0, values.width}, smallest ? -1 : 0, out);
  }
  with_strips(values, splits, [&]<class T>(auto strips) {
    max_as<T>(context, values, strips, smallest ? -1 : 1, out);
  });
}

void ragged_cumsum(const Context& context, const Matrix& values, Indices splits, bool reverse,
                   const Matrix& out) {
  const auto run = [&]<class T>(auto strips) {
    cumsum_as<T>(context, values, strips, reverse, out);
  };
  if (values.dtype == DType::kOther) {
    with_strips_of<uint64_t>(values, splits, run);
  } else {
    with_strips(values, splits, run);
  }
}

void ragged_max_gradient(const Context& context, const Matrix& grad, const Matrix& values,
                         Indices splits, const Matrix& out) {
  with_strips(values, splits, [&]<class T>(auto strips) {
    max_gradient_as<T>(context, grad, values, strips, out);
  });
}

void ragged_softmax(const Context& context, const Matrix& values, Indices splits,
                    const Matrix& out) {
  with_strips(values, splits,
              [&]<class T>(auto strips) { softmax_as<T>(context, values, strips, out); });
}

void ragged_softmax_gradient(const Context& context, const Matrix& grad, const Matrix& softmax,
                             Indices splits, const Matrix& out) {
  with_strips(softmax, splits, [&]<class T>(auto strips) {
    softmax_gradient_as<T>(context, grad, softmax, strips, out);
  });
}

}  // namespace tsg
