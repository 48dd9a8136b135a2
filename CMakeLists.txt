cmake_minimum_required(VERSION 3.18...3.31)
project(kvdelta LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# clang-cl would ignore the options that keep the kernels' bits exact.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR CMAKE_CXX_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC")
  message(FATAL_ERROR "kvdelta's kernels use vector extensions: build with GCC 12 or later, or with Clang. "
                      "On Windows, install MinGW-w64, and set CXX to its g++ or clang++.")
endif()

if(MINGW)
  add_compile_definitions(MS_WIN64=)  # Older Pythons' headers define it only for Microsoft's compiler.
  add_link_options(-static)  # Python does not look on the PATH for the compiler's own DLLs.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills AVX registers with aligned moves, to a stack that it aligns to only 16 bytes there (its bug 54412).
    add_compile_options(-Wa,-muse-unaligned-vector-move)
  endif()
elseif(WIN32)  # Clang with Microsoft's libraries, which lack what __builtin_cpu_supports calls.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} --rtlib=compiler-rt -print-libgcc-file-name
                  OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE)
  link_libraries("${builtins}")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

option(KVDELTA_SANITIZE "Stop at any bad access or undefined behaviour, for fuzzing" OFF)
set(optimisation -O3)
if(KVDELTA_SANITIZE)
  set(optimisation -O1)  # With the checks, -O3 takes very long to compile.
  add_compile_options(-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/threads.cpp)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

function(add_backend name)
  add_library(${name} OBJECT csrc/backend.cpp)
  target_compile_definitions(${name} PRIVATE KVDELTA_ISA=${name})
  # A fused multiply-add or a reordered sum would change bits, and frames would no longer decode elsewhere.
  target_compile_options(${name} PRIVATE ${optimisation} -fno-fast-math -ffp-contract=off -fno-math-errno -fwrapv -Wall -Wno-psabi ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_backend(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_backend(avx2 -mavx2 -mpopcnt)
  add_backend(avxvnni -mavx2 -mpopcnt -mavxvnni)
  set(avx512 -mpopcnt -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized -Wno-maybe-uninitialized)
  add_backend(avx512bw ${avx512})
  add_backend(avx512 ${avx512} -mavx512vnni)
  target_compile_definitions(_native PRIVATE KVDELTA_HAS_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "x86_64")
  add_backend(neon -march=armv8.2-a+dotprod)
  target_compile_definitions(_native PRIVATE KVDELTA_HAS_NEON)
endif()

install(TARGETS _native LIBRARY DESTINATION kvdelta/kernels)
