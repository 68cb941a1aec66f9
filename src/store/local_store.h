// The file system of this machine.
#pragma once
#include "store/store.h"

namespace tensorferry {

[[nodiscard]] std::shared_ptr<Store> local_store();

}  // namespace tensorferry
