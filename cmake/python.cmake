# The Python package: importable from python/ in the build folder, and installed into the wheel.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cc)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE commands)
unite_folders(_core)
# Other extensions in the process, such as TensorStore's, bring their own copies of our libraries.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core DESTINATION tensorferry)
  install(TARGETS tensorferry_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  include(cmake/completions.cmake)
  install_completions(${SKBUILD_DATA_DIR}/share)
  # A wheel has the libraries' code in it, so it has their licences too.
  foreach(package IN LISTS required_packages)
    install(FILES /usr/share/doc/${package}/copyright OPTIONAL DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${package})
  endforeach()
else()
  set(package ${PROJECT_BINARY_DIR}/python/tensorferry)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package})
  file(GLOB python_files CONFIGURE_DEPENDS python/tensorferry/*)
  foreach(file IN LISTS python_files)
    cmake_path(GET file FILENAME name)
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
