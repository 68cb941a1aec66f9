// The files under recipes/, compiled in.
#pragma once
#include <map>
#include <string_view>

namespace tensorferry {

// Maps a path below recipes/ to the file's text.
using EmbeddedFiles = std::map<std::string_view, std::string_view>;

[[nodiscard]] const EmbeddedFiles& embedded_files();

}  // namespace tensorferry
