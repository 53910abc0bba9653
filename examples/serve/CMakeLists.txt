cmake_minimum_required(VERSION 3.18)
project(serve CXX)

# Python only says where the libraries are. To build without it, set these two yourself.
set(PYTHON python3 CACHE STRING "A Python that has torch_sparsegrad installed")
foreach(pair "SPARSEGRAD_LIBRARY;library" "TORCH_ROOT;torch-root")
  list(GET pair 0 variable)
  list(GET pair 1 question)
  if(NOT DEFINED ${variable})
    execute_process(COMMAND ${PYTHON} -m torch_sparsegrad ${question}
                    OUTPUT_VARIABLE ${variable} OUTPUT_STRIP_TRAILING_WHITESPACE
                    RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "${PYTHON} has no torch_sparsegrad; pass -DPYTHON=<one that has>")
    endif()
  endif()
endforeach()

add_executable(serve serve.cpp)
target_compile_features(serve PRIVATE cxx_std_20)
target_include_directories(serve SYSTEM PRIVATE
                           ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_directories(serve PRIVATE ${TORCH_ROOT}/lib)
# The program names no symbol of the library, which registers its ops as it loads. Without this
# flag the linker drops it, and loading a model fails with "Unknown builtin op".
target_link_options(serve PRIVATE LINKER:--no-as-needed)
target_link_libraries(serve PRIVATE torch torch_cpu c10 ${SPARSEGRAD_LIBRARY})
