# One library for each unit and instruction set, installed into sdjax_kernels, where native.py loads them.
include(CheckCXXCompilerFlag)
find_package(Python REQUIRED COMPONENTS Interpreter)

# XLA's headers are those of the oldest jaxlib, which newer ones accept. An isolated build has them at a new path each
# time, so they are copied to a fixed one, which leaves unchanged files alone.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
foreach(header api.h c_api.h ffi.h)
  configure_file("${jaxlib}/include/xla/ffi/api/${header}" "include/xla/ffi/api/${header}" COPYONLY)
endforeach()

# native.py refuses kernels whose sources have changed since.
file(GLOB sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cc *.h)
foreach(source IN LISTS sources)
  file(SHA256 "${CMAKE_CURRENT_SOURCE_DIR}/${source}" digest)
  string(APPEND digests "${digest}  ${source}\n")
endforeach()
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/sources.sha256" "${digests}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/sources.sha256" DESTINATION sdjax_kernels)

# Builds `unit`.cc with the flags that follow `instruction_set`, if the compiler knows them all.
function(add_kernels unit instruction_set)
  set(name ${unit}_${instruction_set})
  foreach(flag IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER "has${flag}" has_flag)
    check_cxx_compiler_flag(${flag} ${has_flag})
    if(NOT ${has_flag})
      message(STATUS "Leaving out ${name}, since the compiler lacks ${flag}")
      return()
    endif()
  endforeach()
  add_library(${name} MODULE ${unit}.cc)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .so CXX_STANDARD 17 CXX_EXTENSIONS OFF)
  target_include_directories(${name} SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/include")
  # These follow the build type's flags, so -O2 holds.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=fast -pthread -fvisibility=hidden -Wall -Wextra ${ARGN})
  target_link_options(${name} PRIVATE -pthread)
  install(TARGETS ${name} DESTINATION sdjax_kernels)
endfunction()

add_kernels(block_kernels portable)
add_kernels(kernels portable)

# processor.py reads a CPU's features from Linux.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
  add_kernels(block_kernels avx2 ${avx2})
  add_kernels(block_kernels avx512 ${avx512})
  # Only FP8 uses BF16 instructions there, and only where matrices.py asks for them.
  check_cxx_compiler_flag(-mavx512bf16 has_mavx512bf16)
  if(has_mavx512bf16)
    set(bf16 -mavx512bf16)
  endif()
  add_kernels(block_kernels avx512_vnni ${avx512} -mavx512vnni ${bf16})
  add_kernels(kernels avx2 ${avx2})
  add_kernels(kernels avx512 ${avx512})
  add_kernels(kernels avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
endif()

# Arm's portable build already has the NEON instructions of Armv8.0.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  foreach(unit block_kernels kernels)
    add_kernels(${unit} neon_dot -march=armv8.2-a+dotprod)
    add_kernels(${unit} neon_bf16 -march=armv8.2-a+dotprod+i8mm+bf16)
  endforeach()
endif()
