# Installs the program, its completions, the library, its public headers and a package for find_package(tensorferry).
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)

install(TARGETS tensorferry_cli)
include(cmake/completions.cmake)
install_completions(${CMAKE_INSTALL_DATADIR})
install(TARGETS tensorferry EXPORT tensorferry-targets)
install(DIRECTORY include/tensorferry TYPE INCLUDE)
install(EXPORT tensorferry-targets NAMESPACE tensorferry:: DESTINATION ${package_folder})

file(CONFIGURE OUTPUT tensorferry-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/tensorferry-targets.cmake)
]])
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry-config.cmake ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake
  DESTINATION ${package_folder})
