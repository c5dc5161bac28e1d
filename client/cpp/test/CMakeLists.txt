foreach(program cases golden)
  add_executable(${program} ${program}.cc sanitizers.cc)
  target_link_libraries(${program} PRIVATE packcall::packcall)
endforeach()
