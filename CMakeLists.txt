cmake_minimum_required(VERSION 3.20)
project(mobe_kernels LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The operator library needs GCC or Clang. On Windows, use WSL.")
endif()

set(kernels runtime/kernels)
add_library(mobe_ops MODULE
  ${kernels}/operands.cpp
  ${kernels}/operators.cpp
  ${kernels}/cpu/attention.cpp
  ${kernels}/cpu/experts.cpp
  ${kernels}/cpu/linear.cpp
  ${kernels}/cpu/portable.cpp
  ${kernels}/cpu/settings.cpp
)
set_target_properties(mobe_ops PROPERTIES
  PREFIX lib
  SUFFIX .so
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
target_compile_features(mobe_ops PRIVATE cxx_std_20)
target_compile_options(mobe_ops PRIVATE
  -Wall -Wextra -fopenmp-simd -ffp-contract=fast -fno-trapping-math
)

# Only these files may use more than the platform's baseline; settings.cpp picks one at load time.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MOBE_X86)
if(MOBE_X86)
  target_compile_definitions(mobe_ops PRIVATE MOBE_X86)
  target_sources(mobe_ops PRIVATE ${kernels}/cpu/avx2.cpp ${kernels}/cpu/avx512.cpp)
  set_source_files_properties(${kernels}/cpu/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c"
  )
  set_source_files_properties(${kernels}/cpu/avx512.cpp PROPERTIES
    COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mprefer-vector-width=512"
  )
endif()

install(TARGETS mobe_ops LIBRARY DESTINATION mobe_runtime)
