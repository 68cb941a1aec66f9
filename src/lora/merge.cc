#include "lora/merge.h"

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "lora/merger.h"

namespace tensorferry::lora {

std::optional<std::string> merge_adapter(Checkpoint& base, Adapter adapter, const ConvertOptions& options,
                                         Converted& out) {
  return Merger(base, std::move(adapter), options, out).run();
}

std::optional<std::string> merge_named(Checkpoint& base, const ConvertOptions& options, Converted& out) {
  const AdapterOptions& given = options.adapter;
  if (given.path.empty()) return merge_adapter(base, {base, given}, options, out);
  if (content_of(base) != Content::kNoAdapter) {
    throw advise(invalid("it holds LoRA factors, and an adapter is merged into a model that has none"), "",
                 "name the base model first, and the adapter with --adapter");
  }
  try {
    Checkpoint adapter = open_adapter(given.path);
    append(out.notes, adapter.notes);
    return merge_adapter(base, {std::move(adapter), given}, options, out);
  } catch (const Error& error) {
    throw about("merging " + printable(given.path), error);
  }
}

}  // namespace tensorferry::lora
