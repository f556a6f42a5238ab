cmake_minimum_required(VERSION 3.18)
project(swarm_transport LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# ARGoS is looked for beside the argos3 program on the PATH, and then in the usual places.
find_program(ARGOS_PROGRAM argos3)
get_filename_component(ARGOS_PREFIX "${ARGOS_PROGRAM}/../.." ABSOLUTE)
find_path(ARGOS_HEADERS argos3/core/config.h HINTS ${ARGOS_PREFIX}/include REQUIRED)
find_path(ZMQ_HEADERS zmq.h REQUIRED)
find_library(ZMQ_LIBRARY zmq REQUIRED)

add_library(swarm_transport MODULE footbot_controller.cpp loop_functions.cpp scenario.cpp settings.cpp trainer_link.cpp)
target_compile_features(swarm_transport PRIVATE cxx_std_17)
target_compile_options(swarm_transport PRIVATE -Wall -Wextra)
target_include_directories(swarm_transport SYSTEM PRIVATE ${ARGOS_HEADERS} ${ZMQ_HEADERS})
target_link_libraries(swarm_transport PRIVATE ${ZMQ_LIBRARY})

foreach(name core_simulator plugin_simulator_entities plugin_simulator_footbot plugin_simulator_genericrobot)
  find_library(ARGOS_${name} argos3${name} HINTS ${ARGOS_PREFIX}/lib PATH_SUFFIXES argos3 REQUIRED)
  target_link_libraries(swarm_transport PRIVATE ${ARGOS_${name}})
endforeach()

# The headers of an ARGoS that was built with Lua include Lua's.
find_package(Lua QUIET)
if(LUA_FOUND)
  target_include_directories(swarm_transport SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
endif()

# The copy in the build folder names the library by its full path, so it runs from anywhere.
file(GENERATE OUTPUT transport.argos INPUT transport.argos.in)
