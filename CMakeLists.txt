cmake_minimum_required(VERSION 3.20)
project(inferry LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "Inferry needs a C++17 compiler, and none was found. Install g++ (Debian, Ubuntu), "
    "gcc-c++ (Fedora), the Xcode command line tools (macOS) or Visual Studio (Windows).")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  native/bindings/module.cpp
  native/bindings/ops.cpp
  native/instruction_sets.cpp
  native/plan.cpp
  native/pool.cpp
  native/ops/attention.cpp
  native/ops/convolution.cpp
  native/ops/delta_net.cpp
  native/ops/elementwise.cpp
  native/ops/experts.cpp
  native/ops/linear.cpp
  native/ops/rows.cpp
  native/portable/kernels.cpp)
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE Threads::Threads)

# Results must not depend on the tile, so the compiler may neither fuse nor reorder float arithmetic.
if(MSVC)
  target_compile_options(_native PRIVATE /fp:precise)
  set(AVX2_FLAGS /arch:AVX2)
  set(AVXVNNI_FLAGS /arch:AVX2)
  set(AVX512_FLAGS /arch:AVX512)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    list(APPEND AVXVNNI_FLAGS -mavxvnni)
    list(APPEND AVX512_FLAGS -mavx512vnni)
  endif()
else()
  target_compile_options(_native PRIVATE -Wall -ffp-contract=off -fno-math-errno)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(AVXVNNI_FLAGS ${AVX2_FLAGS} -mavxvnni)
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 warns about the deliberately undefined registers in its own AVX-512 headers.
    list(APPEND AVX512_FLAGS -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
endif()

# Only these files get wider instructions; the module picks among them when it runs.
include(CheckCXXSourceCompiles)
function(add_instruction_set name macro condition)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  check_cxx_source_compiles("#if !(${condition})\n#error\n#endif" ${macro})
  if(${macro})
    target_compile_definitions(_native PRIVATE ${macro})
    target_sources(_native PRIVATE native/${name}/kernels.cpp)
    set_source_files_properties(native/${name}/kernels.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

option(INFERRY_AVXVNNI_AS_AVX512 "Encode the AVX VNNI kernels for AVX-512, to test them there" OFF)
if(INFERRY_AVXVNNI_AS_AVX512)
  target_compile_definitions(_native PRIVATE INFERRY_AVXVNNI_AS_AVX512)
  set(AVXVNNI_FLAGS ${AVX512_FLAGS})
endif()
set(X86 "defined(__x86_64__) || defined(_M_X64)")
add_instruction_set(avx2 INFERRY_X86 ${X86} ${AVX2_FLAGS})
add_instruction_set(avx512 INFERRY_AVX512 ${X86} ${AVX512_FLAGS})
add_instruction_set(avxvnni INFERRY_AVXVNNI ${X86} ${AVXVNNI_FLAGS})
add_instruction_set(neon INFERRY_NEON "defined(__ARM_FEATURE_DOTPROD)" -march=armv8.2-a+dotprod)

install(TARGETS _native LIBRARY DESTINATION inferry)
