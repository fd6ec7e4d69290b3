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
  native/bindings.cpp
  native/instruction_sets.cpp
  native/plan.cpp
  native/pool.cpp
  native/ops/attention.cpp
  native/ops/linear.cpp
  native/ops/rows.cpp
  native/portable/kernels.cpp)
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE Threads::Threads)

# Results must not depend on the tile, so the compiler may neither fuse nor reorder float arithmetic.
if(MSVC)
  target_compile_options(_native PRIVATE /fp:precise)
  set(AVX2_FLAGS /arch:AVX2)
  set(AVX512_FLAGS /arch:AVX512)
else()
  target_compile_options(_native PRIVATE -Wall -ffp-contract=off -fno-math-errno)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  # GCC 12 warns about the deliberately undefined registers in its own AVX-512 headers.
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

# Only these files get wider instructions; the module picks among them when it runs.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64)
  #error
  #endif
  int main() {}" INFERRY_X86)
if(INFERRY_X86)
  target_compile_definitions(_native PRIVATE INFERRY_X86)
  target_sources(_native PRIVATE native/avx2/kernels.cpp native/avx512/kernels.cpp)
  set_source_files_properties(native/avx2/kernels.cpp PROPERTIES COMPILE_OPTIONS "${AVX2_FLAGS}")
  set_source_files_properties(native/avx512/kernels.cpp PROPERTIES COMPILE_OPTIONS "${AVX512_FLAGS}")
endif()

install(TARGETS _native LIBRARY DESTINATION inferry)
