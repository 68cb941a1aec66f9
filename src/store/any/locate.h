// Chooses the store for a path or a URL.
#pragma once
#include "store/store.h"

namespace tensorferry {

// `url` is a path of this machine, or begins with gs://, s3:// or hf://. The path of the result is such a URL
// too.
[[nodiscard]] Location locate(const std::string& url);

}  // namespace tensorferry
