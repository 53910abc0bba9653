// TensorFlow's SparseCore updates. Each applies one of our rules, under TensorFlow's names.
// Their schemas and their kernels both follow from this list.
#pragma once

#include <array>
#include <span>
#include <string>

namespace tsg {

struct CsrSetting {
  const char* argument;
  const char* in_rule;
  bool is_flag = false;
};

struct CsrUpdateOp {
  const char* rule;
  std::span<const char* const> written;  // the table, and then the rule's slots
  std::span<const CsrSetting> settings;

  std::string name(bool in_place) const {
    return std::string("sparse_dense_matmul_grad_with_") + rule + "_and_csr_input" +
           (in_place ? "_" : "");
  }
};

inline constexpr std::array kSgdWrites{"embedding_table"};
inline constexpr std::array kAdagradWrites{"embedding_table", "accumulator"};
inline constexpr std::array kAdamWrites{"embedding_table", "momenta", "velocity"};
inline constexpr std::array kFtrlWrites{"embedding_table", "accumulator", "linear"};

inline constexpr std::array kAdamArguments{
    CsrSetting{"use_sum_inside_sqrt", "use_sum_inside_sqrt", /*is_flag=*/true},
    CsrSetting{"beta1", "betas[0]"},
    CsrSetting{"beta2", "betas[1]"},
    CsrSetting{"epsilon", "eps"},
};

inline constexpr std::array kFtrlArguments{
    CsrSetting{"multiply_linear_by_learning_rate", "multiply_linear_by_lr", /*is_flag=*/true},
    CsrSetting{"beta", "beta"},
    CsrSetting{"learning_rate_power", "lr_power"},
    CsrSetting{"l1_regularization_strength", "l1"},
    CsrSetting{"l2_regularization_strength", "l2"},
};

inline constexpr std::array kCsrUpdateOps{
    CsrUpdateOp{"sgd", kSgdWrites, {}},
    CsrUpdateOp{"adagrad", kAdagradWrites, {}},
    CsrUpdateOp{"adam", kAdamWrites, kAdamArguments},
    CsrUpdateOp{"ftrl", kFtrlWrites, kFtrlArguments},
};

}  // namespace tsg
