# Builds the CPU kernels. pip runs this through scikit-build-core; see pyproject.toml.
cmake_minimum_required(VERSION 3.20...3.31)
project(sdjax LANGUAGES NONE)

if(SKBUILD_STATE STREQUAL "editable")
  # A plain path, unlike scikit-build-core's import hook, yields to PYTHONPATH and so to another checkout.
  file(WRITE "${PROJECT_BINARY_DIR}/sdjax.pth" "${PROJECT_SOURCE_DIR}\n")
  install(FILES "${PROJECT_BINARY_DIR}/sdjax.pth" DESTINATION .)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()

# The kernels use GCC's vector extensions and POSIX.
if(UNIX AND CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM" AND cxx_std_17 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  # Each isolated build clears the top folder's CMakeFiles. Objects in a subfolder survive, and are used again.
  add_subdirectory(sdjax/ops/cpu/csrc)
else()
  message(WARNING "Found no g++ or clang++ for C++17, so sdjax is installed without its CPU kernels. "
                  "It will run on XLA's own operations, several times slower.")
endif()
