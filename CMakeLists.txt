# Builds vlfast._C. It takes pointers and numpy arrays and does not link libtorch, so one build
# serves every torch version.
cmake_minimum_required(VERSION 3.24)
project(vlfast LANGUAGES CXX)

option(VLFAST_CUDA "Compile the CUDA kernels if nvcc is found" ON)
option(VLFAST_SANITIZE "Check the C++ with AddressSanitizer and UBSan; see .ci/sanitize" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Files that end in .cu or _cuda.cpp need the CUDA toolkit; the rest build anywhere.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/*.cu csrc/*_cuda.cpp)
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS csrc/*_simd.cpp)
list(FILTER host_sources EXCLUDE REGEX "_(cuda|simd)\\.cpp$")

pybind11_add_module(_C NO_EXTRAS ${host_sources})
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -fno-math-errno
                                                            -fopenmp-simd>)

if(VLFAST_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-g1>")
  target_link_options(_C PRIVATE ${sanitizers})
  # ASan alone misses an index past a vector's size but within its capacity.
  target_compile_definitions(_C PRIVATE _GLIBCXX_ASSERTIONS)
endif()

# Files that end in _simd.cpp are compiled once for each vector width; see csrc/cpu/runtime.h.
function(add_vector_width lanes)
  add_library(simd${lanes} OBJECT ${simd_sources})
  set_target_properties(simd${lanes} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET
                                                                             hidden)
  target_include_directories(simd${lanes} PRIVATE csrc)
  target_compile_definitions(simd${lanes} PRIVATE VLFAST_LANES=${lanes})
  target_compile_options(simd${lanes} PRIVATE -O2 -Wall -Wextra -fno-math-errno -ffp-contract=fast
                                              ${sanitizers} ${ARGN})
  target_link_libraries(_C PRIVATE simd${lanes})
endfunction()

add_vector_width(4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_vector_width(8 -mavx2 -mfma)
  add_vector_width(16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(_C PRIVATE VLFAST_WITH_AVX)
endif()

if(VLFAST_CUDA)
  # "native" fails without a GPU. sm_80 code runs on every 8.x card; its PTX serves later ones.
  # 90a has Hopper's own instructions, which csrc/feed_forward needs.
  set(architectures 80 90a-real)
  if(CMAKE_CUDA_ARCHITECTURES)
    set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(architectures $ENV{CUDAARCHS})
  endif()
  # CMake tries nvcc on these, and a recent one refuses the oldest architectures.
  set(CMAKE_CUDA_ARCHITECTURES 80)
  unset(ENV{CUDAARCHS})
  include(CheckLanguage)
  check_language(CUDA)
endif()

if(VLFAST_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  include(cmake/architectures.cmake)
  supported_architectures(supported ${architectures})
endif()

if(supported)
  find_package(CUDAToolkit REQUIRED)
  target_sources(_C PRIVATE ${cuda_sources})
  set_target_properties(_C PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES "${supported}")
  target_compile_definitions(_C PRIVATE VLFAST_WITH_CUDA)
  target_link_libraries(_C PRIVATE CUDA::cudart_static)
else()
  message(STATUS "vlfast: building without the CUDA kernels")
endif()

install(TARGETS _C LIBRARY DESTINATION vlfast)
