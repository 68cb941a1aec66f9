// Advice that only `convert` can give. The other operations take it out of their errors.
#pragma once

namespace tensorferry {

// It ends a fix.
inline constexpr const char* kOrCopy =
    "; or copy the tensors as they are with --to orbax or --to safetensors";

}  // namespace tensorferry
