// Chooses the store for a path or a URL.
//
// This folder sits above the local store and the remote ones, so that the rest of store/ does not depend on
// store/remote/. Callers see only the Location that it returns.
#pragma once
#include "store/store.h"

namespace tensorferry {

// `url` is a path of this machine, or begins with gs://, s3:// or hf://. The path of the result is such a URL
// too.
[[nodiscard]] Location locate(const std::string& url);

// Returns `url` with `commit` as its revision. A path outside the Hub is returned unchanged.
[[nodiscard]] std::string url_at_commit(const std::string& url, const std::string& commit);

// Returns a path or a URL of `where` that locate() reads at the same commit, even if a branch moves
// meanwhile.
[[nodiscard]] std::string pinned_url(const Location& where);

}  // namespace tensorferry
