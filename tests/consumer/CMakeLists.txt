cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(tensorferry REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE tensorferry::tensorferry)
