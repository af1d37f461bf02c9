cmake_minimum_required(VERSION 3.22)
project(dualkern LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/cpu/api.cpp
                    csrc/layers/bind.cpp csrc/layers/scratch.cpp)
target_compile_definitions(_C PRIVATE DK_WITH_CPU)
target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)

# The same kernels once for each instruction set; csrc/cpu/api.cpp chooses at run time.
function(add_cpu_kernels isa)
  add_library(${isa} OBJECT csrc/cpu/step.cpp csrc/cpu/loss.cpp csrc/layers/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE DK_ISA=${isa})
  target_compile_options(${isa} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno
                         $<$<CXX_COMPILER_ID:GNU>:--param=max-unswitch-insns=200> ${ARGN})
  target_link_libraries(${isa} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_C PRIVATE ${isa})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns, wrongly, inside its own AVX-512 headers.
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

# setup.py names the compiler when it finds one.
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  target_sources(_C PRIVATE csrc/cuda/api.cu csrc/cuda/step.cu csrc/cuda/loss.cu)
  target_compile_definitions(_C PRIVATE DK_WITH_CUDA)
  target_compile_options(_C PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--threads=0 --expt-relaxed-constexpr>)
  # Linked statically, the module imports on a machine with no driver.
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
endif()
