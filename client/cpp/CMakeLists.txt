cmake_minimum_required(VERSION 3.18)
project(packcall LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

# The lite runtime needs no descriptors, so it builds quicker and adds nothing to the process's registry of protos.
get_filename_component(protos ../../protos ABSOLUTE)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(name error value exchange service)
  list(APPEND proto_files ${protos}/packcall/v1/${name}.proto)
  list(APPEND messages ${generated}/packcall/v1/${name}.pb.cc ${generated}/packcall/v1/${name}.pb.h)
endforeach()
add_custom_command(
  OUTPUT ${messages}
  COMMAND protobuf::protoc -I${protos} --cpp_out=lite:${generated} ${proto_files}
  DEPENDS ${proto_files})
set_source_files_properties(${messages} PROPERTIES COMPILE_OPTIONS -w)

add_library(packcall
  src/channel.cc src/client.cc src/connection.cc src/conversation.cc src/error.cc src/payload.cc src/tensor.cc
  src/value.cc ${messages})
add_library(packcall::packcall ALIAS packcall)
set_target_properties(packcall PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(packcall PUBLIC cxx_std_17)
target_include_directories(packcall PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(packcall SYSTEM PRIVATE ${generated})
target_link_libraries(packcall PRIVATE gRPC::grpc++ protobuf::libprotobuf Threads::Threads)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/packcall)
install(TARGETS packcall EXPORT targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/packcall TYPE INCLUDE)
install(EXPORT targets NAMESPACE packcall:: DESTINATION ${package})
install(FILES cmake/packcallConfig.cmake cmake/dependencies.cmake DESTINATION ${package})

option(PACKCALL_TESTS "Build the programs that tests/languages/test_cpp.py runs" OFF)
if(PACKCALL_TESTS)
  add_subdirectory(test)
endif()
