cmake_minimum_required(VERSION 3.18)
project(serve CXX)

# Python only says where the libraries are. To build without it, set these two yourself.
set(PYTHON python3 CACHE STRING "A Python that has torch_sparsegrad installed")
foreach(pair "torch_sparsegrad_DIR;cmake-dir" "TORCH_ROOT;torch-root")
  list(GET pair 0 variable)
  list(GET pair 1 question)
  if(NOT ${variable})
    execute_process(COMMAND ${PYTHON} -m torch_sparsegrad ${question}
                    OUTPUT_VARIABLE ${variable} OUTPUT_STRIP_TRAILING_WHITESPACE
                    RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "${PYTHON} has no torch_sparsegrad; pass -DPYTHON=<one that has>")
    endif()
  endif()
endforeach()

find_package(torch_sparsegrad REQUIRED)
add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE torch_sparsegrad::server)
