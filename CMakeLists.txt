cmake_minimum_required(VERSION 3.20)
project(mobe_kernels LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The operator library needs GCC or Clang. On Windows, use WSL.")
endif()

string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux is_linux)
option(MOBE_CUDA "Compile the CUDA kernels, with Triton" ${is_linux})
option(MOBE_HARNESS "Build the tests' harness in place of the library" OFF)

set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/runtime/kernels)
if(MOBE_HARNESS)
  add_executable(mobe_ops tests/kernels/harness.cpp)
  target_link_options(mobe_ops PRIVATE -pthread)
else()
  add_library(mobe_ops MODULE ${kernels}/entry.cpp ${kernels}/ort_plugin.cpp)
  set_target_properties(mobe_ops PROPERTIES PREFIX lib SUFFIX .so)
  install(TARGETS mobe_ops LIBRARY DESTINATION mobe_runtime)
  install(FILES plugins/register_mobe.py DESTINATION optimum/commands/register)
  # `package --platform` compiles these for another processor.
  install(FILES CMakeLists.txt DESTINATION mobe_runtime/sources)
  install(DIRECTORY runtime/kernels DESTINATION mobe_runtime/sources/runtime
    FILES_MATCHING PATTERN *.cpp PATTERN *.h PATTERN __pycache__ EXCLUDE
  )
endif()

target_sources(mobe_ops PRIVATE
  ${kernels}/operands.cpp
  ${kernels}/operators.cpp
  ${kernels}/cpu/attention.cpp
  ${kernels}/cpu/experts.cpp
  ${kernels}/cpu/linear.cpp
  ${kernels}/cpu/lookup.cpp
  ${kernels}/cpu/portable.cpp
  ${kernels}/cpu/settings.cpp
  ${kernels}/cuda/attention.cpp
  ${kernels}/cuda/driver.cpp
  ${kernels}/cuda/products.cpp
)
set_target_properties(mobe_ops PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(mobe_ops PRIVATE ${kernels})
target_link_libraries(mobe_ops PRIVATE ${CMAKE_DL_LIBS})
target_compile_features(mobe_ops PRIVATE cxx_std_20)
target_compile_options(mobe_ops PRIVATE
  -Wall -Wextra -fopenmp-simd -ffp-contract=fast -fno-trapping-math
)

# Only these files may use more than the platform's baseline; settings.cpp picks one at load time.
function(instruction_set name)
  target_sources(mobe_ops PRIVATE ${kernels}/cpu/${name}.cpp)
  set_source_files_properties(${kernels}/cpu/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MOBE_X86)
check_cxx_symbol_exists(__aarch64__ "" MOBE_ARM)
if(MOBE_X86)
  target_compile_definitions(mobe_ops PRIVATE MOBE_X86)
  instruction_set(avx2 -mavx2 -mfma -mf16c)
  instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
    -mprefer-vector-width=512
  )
elseif(MOBE_ARM)
  target_compile_definitions(mobe_ops PRIVATE MOBE_ARM)
  instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(MOBE_CUDA)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  file(GLOB triton_sources ${kernels}/cuda/*.py)
  add_custom_command(OUTPUT images.cpp
    COMMAND Python::Interpreter -B ${kernels}/cuda/build.py images.cpp
    DEPENDS ${triton_sources}
    COMMENT "Compiling the CUDA kernels"
  )
  target_sources(mobe_ops PRIVATE images.cpp)
else()
  target_sources(mobe_ops PRIVATE ${kernels}/cuda/no_images.cpp)
endif()
