// A model on the Hugging Face Hub, for reading. Its revision is pinned to one commit on the first use.
#pragma once
#include "store/remote/url.h"
#include "store/store.h"

namespace tensorferry::remote {

// Files that the Hub's own tools have cached are read from there, and nothing is added to that cache.
[[nodiscard]] std::shared_ptr<Store> hub_store(const StoreUrl& url);

}  // namespace tensorferry::remote
