# How the C++ is compiled, for every library.
option(JAXOPS_SANITIZE "Build with ASan and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include_directories(SYSTEM "${JAXLIB}/include")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The vectors are written out, so -O3 would only lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# The kernels read the floating-point status flags, which Clang ignores by default.
string(APPEND CMAKE_CXX_FLAGS " -Wall -Wno-psabi -ffp-contract=fast -fno-math-errno -ftrapping-math")
if(JAXOPS_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(JAXOPS_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()
