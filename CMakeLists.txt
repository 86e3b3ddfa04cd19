cmake_minimum_required(VERSION 3.18...3.31)
project(specrace LANGUAGES CXX)

option(SPECRACE_PYTHON "Build the Python extension" ON)
option(SPECRACE_DIGEST "Build the program that checks the kernels' bits without Python" OFF)
option(SPECRACE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Equal bits everywhere: the compiler may neither fuse nor reorder arithmetic, whatever CXXFLAGS says.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(SPECRACE_SANITIZE)
  add_compile_definitions(SPECRACE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/cache/*.cpp csrc/layers/*.cpp csrc/runtime/*.cpp)
include_directories(csrc)
add_library(core STATIC csrc/decoder.cpp csrc/head.cpp csrc/layer_stack.cpp ${sources})
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE
    SPECRACE_ISA=${isa} SPECRACE_ISA_NAME="${isa}" SPECRACE_SIMD="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE -Wall -Wextra ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "specrace builds for one architecture at a time; set ARCHFLAGS to -arch arm64 or -arch x86_64")
endif()

# Ask the compiler what it targets: the host's name is wrong when a Mac builds for its other architecture.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" SPECRACE_X86)
add_kernels(portable)
if(SPECRACE_X86)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  set(avx512_options -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  add_kernels(avx512vnni ${avx512_options})
  add_kernels(avx512 ${avx512_options} -mavx512bf16)
else()
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

if(SPECRACE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION specrace)
endif()

if(SPECRACE_DIGEST)
  add_executable(digest tests/backends/native/digest.cpp)
  target_link_libraries(digest PRIVATE core)
endif()
