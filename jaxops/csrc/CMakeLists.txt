cmake_minimum_required(VERSION 3.20)
project(jaxops LANGUAGES CXX)

include(settings.cmake)
find_package(Threads REQUIRED)

include_directories(.)
add_library(runtime OBJECT runtime/batch.cc runtime/call.cc runtime/handler.cc
  runtime/scratch.cc runtime/team.cc)

# A library for each instruction set, so that the linker cannot mix their inline functions.
function(add_kernels name)
  add_library(${name} MODULE scan/kernels.cc segment/kernels.cc reduce/kernels.cc graph/kernels.cc
    recurrence/shared_gates.cc state_space/kernels.cc reduce/underflow.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE runtime Threads::Threads)
  set_target_properties(${name} PROPERTIES PREFIX "libjaxops_" SUFFIX ".so")
  install(TARGETS ${name} LIBRARY DESTINATION jaxops)
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86_64)
if(IS_X86_64)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
endif()
if(IS_X86_64 AND NOT JAXOPS_SANITIZE)
  # Few x86-64 processors lack AVX2, so this one is built for a short install.
  add_kernels(baseline -O1 -DJAXOPS_SHORT_BUILD)
else()
  add_kernels(baseline)
endif()

include(cuda/wanted.cmake)
if(JAXOPS_HAS_CUDA)
  add_subdirectory(cuda)
endif()
