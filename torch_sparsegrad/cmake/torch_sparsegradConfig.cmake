# Defines the target torch_sparsegrad::server: our ops, torch_sparsegrad/server.h, and LibTorch.
#
# LibTorch is the one in TORCH_ROOT, or else the torch that is installed beside this package.
# TORCH_SPARSEGRAD_LIBRARY names another build of our library.
get_filename_component(_package "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
if(NOT TORCH_ROOT)
  get_filename_component(TORCH_ROOT "${_package}/../torch" ABSOLUTE)
endif()
if(NOT TORCH_SPARSEGRAD_LIBRARY)
  set(TORCH_SPARSEGRAD_LIBRARY "${_package}/libtorch_sparsegrad.so")
endif()

if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cpu.so")
  set(torch_sparsegrad_FOUND FALSE)
  set(torch_sparsegrad_NOT_FOUND_MESSAGE
      "${TORCH_ROOT} has no LibTorch; pass -DTORCH_ROOT=$(torch-sparsegrad torch-root)")
elseif(NOT TARGET torch_sparsegrad::server)
  find_package(Threads REQUIRED)
  add_library(torch_sparsegrad::server INTERFACE IMPORTED)
  target_compile_features(torch_sparsegrad::server INTERFACE cxx_std_20)
  target_include_directories(torch_sparsegrad::server INTERFACE "${_package}/include"
                             "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
  target_link_directories(torch_sparsegrad::server INTERFACE "${TORCH_ROOT}/lib")
  # A program names no symbol of our library, which registers its ops as it loads. Without this
  # flag the linker drops it.
  target_link_options(torch_sparsegrad::server INTERFACE LINKER:--no-as-needed)
  target_link_libraries(torch_sparsegrad::server INTERFACE torch torch_cpu c10
                        "${TORCH_SPARSEGRAD_LIBRARY}" Threads::Threads)
endif()
unset(_package)
