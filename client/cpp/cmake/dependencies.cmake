find_package(Threads REQUIRED)
# Protobuf's own package knows what it links to. Where it has none, as on Debian 12, CMake's module finds it.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
