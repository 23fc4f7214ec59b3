cmake_minimum_required(VERSION 3.16)
project(kod_proposals)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(sensor_msgs REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB interfaces RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS msg/*.msg srv/*.srv)
rosidl_generate_interfaces(${PROJECT_NAME} ${interfaces} DEPENDENCIES builtin_interfaces geometry_msgs sensor_msgs std_msgs)

# rosidl has already made the Python package of this name, so ours is copied into it.
ament_get_python_install_dir(python_dir)
install(DIRECTORY kod_proposals/ config DESTINATION ${python_dir}/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

set(KOD_PYTHON "/usr/bin/env python3" CACHE STRING "The Python that runs the nodes and kod")
foreach(script node kod)
  configure_file(scripts/${script} scripts/${script} @ONLY)
endforeach()
foreach(name proposer tracker scorer consolidator recogniser replay)
  install(PROGRAMS ${PROJECT_BINARY_DIR}/scripts/node DESTINATION lib/${PROJECT_NAME} RENAME ${name})
endforeach()
install(PROGRAMS ${PROJECT_BINARY_DIR}/scripts/kod DESTINATION bin)
install(PROGRAMS ${PROJECT_BINARY_DIR}/scripts/kod DESTINATION lib/${PROJECT_NAME})

ament_export_dependencies(rosidl_default_runtime)
ament_package()
