cmake_minimum_required(VERSION 3.20)
project(jaxops LANGUAGES CXX)

if(WIN32)
  message(FATAL_ERROR "The kernels build on Linux and macOS. Windows takes the portable path.")
endif()

include(settings.cmake)
find_package(Threads REQUIRED)

include_directories(.)
add_library(runtime OBJECT runtime/batch.cc runtime/call.cc runtime/handler.cc
  runtime/scratch.cc runtime/team.cc)

function(add_jaxops_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "libjaxops_" SUFFIX ".so")
  install(TARGETS ${name} LIBRARY DESTINATION jaxops)
endfunction()

# A library for each instruction set, so that the linker cannot mix their inline functions.
function(add_kernels name)
  add_jaxops_library(${name} scan/kernels.cc segment/kernels.cc reduce/kernels.cc graph/kernels.cc
    recurrence/shared_gates.cc state_space/kernels.cc reduce/underflow.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE runtime Threads::Threads)
endfunction()

add_jaxops_library(probe runtime/probe.cc)

include(CheckCXXSymbolExists)
include(CheckCXXSourceRuns)
check_cxx_symbol_exists(__x86_64__ "" HAS_AVX2_KERNELS)
if("$ENV{JAXOPS_EVERY_INSTRUCTION_SET}" OR CMAKE_CROSSCOMPILING)
  set(FOR_EVERY_PROCESSOR ON)
elseif(HAS_AVX2_KERNELS)
  check_cxx_source_runs("#include \"${CMAKE_CURRENT_SOURCE_DIR}/runtime/probe.cc\"
    int main() { return !jaxops_supports_avx2(); }" RUNS_AVX2)
  set(HAS_AVX2_KERNELS "${RUNS_AVX2}")
endif()

if(HAS_AVX2_KERNELS)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
endif()
if(NOT HAS_AVX2_KERNELS OR (FOR_EVERY_PROCESSOR AND JAXOPS_SANITIZE))
  add_kernels(baseline)
elseif(FOR_EVERY_PROCESSOR)
  # Few x86-64 processors lack AVX2, so this one is kept small and quick to build.
  add_kernels(baseline -O1 -DJAXOPS_SHORT_BUILD)
endif()

include(cuda/wanted.cmake)
if(JAXOPS_HAS_CUDA)
  add_subdirectory(cuda)
endif()
