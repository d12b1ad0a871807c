cmake_minimum_required(VERSION 3.20)
project(jaxops LANGUAGES CXX)

option(JAXOPS_SANITIZE "Build with ASan and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The vectors are written out, so -O3 would only lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# The kernels read the floating-point status flags, which Clang ignores by default.
add_compile_options(-Wall -Wno-psabi -ffp-contract=fast -fno-math-errno -ftrapping-math)
if(JAXOPS_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(JAXOPS_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

include_directories(.)
add_library(runtime OBJECT runtime/batch.cc runtime/call.cc runtime/handler.cc
  runtime/scratch.cc runtime/team.cc)
target_include_directories(runtime SYSTEM PRIVATE "${JAXLIB}/include")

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
