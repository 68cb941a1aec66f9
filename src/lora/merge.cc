#include "lora/merge.h"

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "lora/merger.h"

namespace tensorferry::lora {

Merged merge_adapter(Checkpoint& base, Adapter adapter, const ConvertOptions& options) {
  return Merger(base, std::move(adapter), options).run();
}

Merged merge_named(Checkpoint& base, const ConvertOptions& options) {
  const AdapterOptions& given = options.adapter;
  if (given.path.empty()) return merge_adapter(base, {base, given}, options);
  if (content_of(base) != Content::kNoAdapter) {
    throw advise(invalid("it holds LoRA factors, and an adapter is merged into a model that has none"), "",
                 "name the base model first, and the adapter with --adapter");
  }
  try {
    const Checkpoint adapter = open_adapter(given.path);
    Merged merged = merge_adapter(base, {adapter, given}, options);
    merged.notes.insert(merged.notes.begin(), adapter.notes.begin(), adapter.notes.end());
    return merged;
  } catch (const Error& error) {
    throw about("merging " + printable(given.path), error);
  }
}

}  // namespace tensorferry::lora
