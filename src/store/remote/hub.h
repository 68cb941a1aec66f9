// A model on the Hugging Face Hub, for reading. Its revision is pinned to one commit on the first use.
#pragma once
#include "store/remote/url.h"
#include "store/store.h"

namespace tensorferry::remote {

// Returns the store. It reads files that the Hub's own tools have cached from that cache, and adds nothing to
// it.
[[nodiscard]] std::shared_ptr<Store> hub_store(const StoreUrl& url);

}  // namespace tensorferry::remote
