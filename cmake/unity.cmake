# Most of a file's compile time goes to the standard and third-party headers, which a folder's files share.
# Without a unity build, they are precompiled.
function(unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  # Highway includes a kernel's file once more for each instruction set.
  list(FILTER sources EXCLUDE REGEX "/src/kernel/[^/]*$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  if(NOT CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <functional> <future> <map> <set> <unordered_map>
      <variant> <boost/container/small_vector.hpp> <fmt/format.h>)
  endif()
endfunction()
