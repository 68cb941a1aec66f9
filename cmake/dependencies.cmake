# Finds the system libraries, and sets `dependencies` to those that the library links.
find_package(Threads REQUIRED)
set(dependencies Threads::Threads)
set(missing_packages "")

# `library` is empty for a package that has only headers.
function(require_package package header library)
  find_path(${package}_INCLUDE_DIR ${header})
  if(library)
    find_library(${package}_LIBRARY ${library})
    set(dependencies ${dependencies} ${${package}_LIBRARY} PARENT_SCOPE)
  endif()
  if(NOT ${package}_INCLUDE_DIR OR (library AND NOT ${package}_LIBRARY))
    set(missing_packages "${missing_packages} ${package}" PARENT_SCOPE)
  else()
    include_directories(SYSTEM ${${package}_INCLUDE_DIR})
  endif()
endfunction()

require_package(libblosc-dev blosc.h blosc)
require_package(libboost-dev boost/container/small_vector.hpp "")
require_package(libcli11-dev CLI/CLI.hpp "")
require_package(libcurl4-openssl-dev curl/curl.h curl)
require_package(libfmt-dev fmt/format.h fmt)
require_package(libhwy-dev hwy/highway.h hwy)
require_package(libisal-dev isa-l/crc.h isal)
require_package(libpcre2-dev pcre2.h pcre2-8)
require_package(libpugixml-dev pugixml.hpp pugixml)
require_package(libsimdjson-dev simdjson.h simdjson)
require_package(libssl-dev openssl/evp.h crypto)
require_package(libxxhash-dev xxhash.h xxhash)
require_package(libyaml-cpp-dev yaml-cpp/yaml.h yaml-cpp)
require_package(libzstd-dev zstd.h zstd)
require_package(nlohmann-json3-dev nlohmann/json.hpp "")

if(missing_packages)
  message(FATAL_ERROR "Some libraries are missing. On Debian 12, Ubuntu 24.04 or later:\n"
    "  sudo apt-get install${missing_packages}\n"
    "On other systems, or without root, use environment.yml as docs/install.md describes.")
endif()

# A static library does not bring those that it needs.
if(TENSORFERRY_STATIC_LIBRARIES)
  foreach(library IN ITEMS ssl crypto lz4 snappy z zstd)
    list(APPEND dependencies ${TENSORFERRY_STATIC_LIBRARIES}/lib/lib${library}.a)
  endforeach()
  list(APPEND dependencies ${CMAKE_DL_LIBS})
endif()
