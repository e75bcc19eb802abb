# Builds the kernels for Arm as a wheel would, with the runner that loads them and this machine's relay to it.
cmake_minimum_required(VERSION 3.20...3.31)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(sdjax_on_arm LANGUAGES CXX)

add_subdirectory(../../../sdjax/ops/cpu/csrc kernels)
set(headers "${CMAKE_CURRENT_BINARY_DIR}/kernels/include")

add_executable(runner runner.cc)
set_target_properties(runner PROPERTIES CXX_STANDARD 17)
target_include_directories(runner SYSTEM PRIVATE "${headers}")
target_compile_options(runner PRIVATE -O1)

add_custom_command(
  OUTPUT relay.so DEPENDS relay.cc wire.h
  COMMAND c++ -std=c++17 -shared -fPIC -isystem "${headers}" "${CMAKE_CURRENT_SOURCE_DIR}/relay.cc" -o relay.so)
add_custom_target(relay ALL DEPENDS relay.so)
