# Sets JAXOPS_HAS_CUDA. JAXOPS_CUDA=1 requires the CUDA kernels and 0 leaves them out. Unset, they
# are built where there is an NVIDIA driver, and an nvcc that is new enough and works.
if("$ENV{JAXOPS_CUDA}" MATCHES "^[01]$")
  set(JAXOPS_HAS_CUDA "$ENV{JAXOPS_CUDA}")
elseif(NOT "$ENV{JAXOPS_CUDA}" STREQUAL "")
  message(FATAL_ERROR "JAXOPS_CUDA must be 0, 1 or unset, and is '$ENV{JAXOPS_CUDA}'")
else()
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ctypes; ctypes.CDLL('libcuda.so.1')"
    RESULT_VARIABLE lacks_driver ERROR_QUIET)
  if(NOT lacks_driver)
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
      execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_version)
      string(REGEX MATCH "release (1[2-9]|[2-9][0-9])" JAXOPS_HAS_CUDA "${nvcc_version}")
    endif()
  endif()
endif()
