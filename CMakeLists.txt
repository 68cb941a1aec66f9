cmake_minimum_required(VERSION 3.22)
project(tensorferry VERSION 0.2.0 LANGUAGES CXX)

option(CMAKE_UNITY_BUILD "Compile each folder at once, which is quicker from scratch and slower after an edit" OFF)
option(TENSORFERRY_TESTS "Build the C++ tests" OFF)
option(TENSORFERRY_FUZZ "Build the libFuzzer program, with Clang" OFF)
option(TENSORFERRY_PYTHON "Build the Python package" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Contraction would fuse a multiplication with an addition, and results must not depend on the processor.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
# For the same reason, char is signed on Arm too. GCC's notes there are about a calling convention of 2020.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_compile_options(-fsigned-char -Wno-psabi)
endif()

# GCC takes the moves of Boost's small_vector for reads out of bounds, and some changes of strings for overlaps.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overread;-Wno-restrict>")
# From release 13 on, it takes any reference that a function returns for one into a temporary argument.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_compile_options(-Wno-dangling-reference)
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/embed_recipes.cmake)
include(cmake/unity.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|python)/[^/]*$")
add_library(tensorferry STATIC ${library_sources} ${embedded_recipes})
# The element-wise kernels are plain loops that the compiler has to vectorise.
set_source_files_properties(src/kernel/arithmetic.cc src/kernel/low_rank.cc src/kernel/quantize.cc
  src/kernel/sums.cc src/kernel/values.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/ops/convert/conversion.cc
  PROPERTIES COMPILE_DEFINITIONS TENSORFERRY_VERSION="${PROJECT_VERSION}")
add_library(tensorferry::tensorferry ALIAS tensorferry)
target_compile_features(tensorferry PUBLIC cxx_std_20)
target_include_directories(tensorferry
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(tensorferry PRIVATE ${dependencies})
unite_folders(tensorferry)

# The Python package runs the same commands.
file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.cc)
list(FILTER command_sources EXCLUDE REGEX "/main.cc$")
add_library(commands OBJECT ${command_sources})
target_include_directories(commands PUBLIC src)
target_compile_definitions(commands PUBLIC TENSORFERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(commands PUBLIC tensorferry)
unite_folders(commands)

add_executable(tensorferry_cli src/cli/main.cc)
set_target_properties(tensorferry_cli PROPERTIES OUTPUT_NAME tensorferry)
target_link_libraries(tensorferry_cli PRIVATE commands)

if(TENSORFERRY_PYTHON OR SKBUILD)
  include(cmake/python.cmake)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

include(cmake/tests.cmake)
