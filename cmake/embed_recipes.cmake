# Compiles recipes/ into the library, and sets `embedded_recipes` to the generated source.
file(GLOB_RECURSE recipe_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/recipes recipes/*.yaml)
set(entries "")
foreach(name IN LISTS recipe_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS recipes/${name})
  file(READ ${PROJECT_SOURCE_DIR}/recipes/${name} text)
  string(APPEND entries "{\"${name}\", R\"recipe(${text})recipe\"},\n")
endforeach()
set(embedded_recipes ${PROJECT_BINARY_DIR}/embedded_recipes.cc)
file(CONFIGURE OUTPUT ${embedded_recipes} @ONLY CONTENT [[
#include "core/embedded.h"
const tensorferry::EmbeddedFiles& tensorferry::embedded_files() {
  static const EmbeddedFiles files{@entries@};
  return files;
}
]])
