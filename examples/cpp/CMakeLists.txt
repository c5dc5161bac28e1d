cmake_minimum_required(VERSION 3.18)
project(robot LANGUAGES CXX)

find_package(packcall REQUIRED)
add_executable(robot robot.cc)
target_link_libraries(robot PRIVATE packcall::packcall)
