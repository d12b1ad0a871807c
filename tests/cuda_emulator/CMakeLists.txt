# The CUDA kernels, built for the CPU. It takes the options of the product's own build.
cmake_minimum_required(VERSION 3.20)
project(jaxops_cuda_emulator LANGUAGES CXX)

set(SOURCE "${CMAKE_CURRENT_SOURCE_DIR}/../../jaxops/csrc")
include("${SOURCE}/settings.cmake")

file(GLOB KERNELS CONFIGURE_DEPENDS "${SOURCE}/cuda/*.cu")
set_source_files_properties(${KERNELS} PROPERTIES LANGUAGE CXX)
add_library(cuda_emulator MODULE handler.cc scheduler.cc "${SOURCE}/runtime/call.cc" ${KERNELS})
include_xla_headers_in(handler.cc)
# This folder comes first, for its cuda/block.h.
target_include_directories(cuda_emulator PRIVATE . "${SOURCE}")
# nvcc fuses products too.
target_compile_options(cuda_emulator PRIVATE -O1 -mfma -mf16c -fno-strict-aliasing
  -Wno-maybe-uninitialized)
