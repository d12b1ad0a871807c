enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
add_jaxops_library(cuda ${kernels} handler.cc launches.cc ../runtime/call.cc)
set_target_properties(cuda PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF
  CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(cuda PRIVATE CUDA::cudart_static)
include_xla_headers_in(handler.cc)

# One PTX serves every GPU from 8.0 on. The driver compiles it for those that are not named here.
set(JAXOPS_CUDA_CODE "sm_80,sm_90" CACHE STRING "The GPUs to compile machine code for")
set_source_files_properties(handler.cc PROPERTIES
  COMPILE_DEFINITIONS "JAXOPS_CUDA_CODE=\"${JAXOPS_CUDA_CODE}\"")
set(flags "-gencode=arch=compute_80,code=[compute_80,${JAXOPS_CUDA_CODE}]")
option(JAXOPS_FORBID_SPILLS "Fail if a kernel keeps anything in local memory" OFF)
if(JAXOPS_FORBID_SPILLS)
  list(APPEND flags "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
endif()
target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
