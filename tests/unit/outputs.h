// The kinds of output that the crash tests write, and the sources that they write them from.
#pragma once
#include <ostream>

#include "engine/run.h"
#include "format/any/open.h"
#include "format/safetensors/writer.h"
#include "memory_store.h"
#include "ops/convert/convert.h"
#include "samples.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {

inline constexpr Store::Traits kDisk{.concurrency = 1};

constexpr Store::Traits bucket_with_parts_of(std::int64_t bytes) {
  return {.renames = false, .min_part_bytes = bytes, .concurrency = 1};
}

struct OutputKind {
  std::string name;
  Target to;
  OrbaxOptions orbax;
  std::string path = "/runs/today/out";
};

inline void PrintTo(const OutputKind& kind, std::ostream* out) { *out << kind.name; }

// Of a tree as it is.
inline std::vector<OutputKind> output_kinds() {
  return {{"Ocdbt", Target::kOrbax},
          {"Planes", Target::kOrbax, {Compression::kPlanes}},
          {"Files", Target::kOrbax, {.zarr = 2, .ocdbt = false}},
          {"Folder", Target::kSafetensors},
          {"OneFile", Target::kSafetensors, {}, "/runs/today/out.safetensors"}};
}

// Leaves out what differs between two runs: the save's id, the times, and the files that depend on those.
inline Files timeless(const Files& files) {
  Files same;
  for (const auto& [path, content] : files) {
    const std::size_t name = path.rfind('/') + 1;
    const bool has_id = is_named_by_id(path);
    const bool is_orbax_sidecar =
        path.ends_with("/tensorferry.json") && files.contains(path.substr(0, name) + "_METADATA");
    const bool differs = is_orbax_sidecar || path.ends_with("-index") || path.ends_with("/manifest.ocdbt") ||
                         path.ends_with("/_CHECKPOINT_METADATA") || path.ends_with(kCommitMarker);
    std::string ending = has_id ? path.substr(path.rfind('-')) : path.substr(name);
    // A bucket's data files have long random numbers, so they go by their content.
    if (has_id && ending.size() > 12) ending = fmt::format("-{}", std::hash<std::string>()(content));
    same[path.substr(0, name) + ending] += differs ? "." : content;
  }
  return same;
}

// Returns the bytes of each tensor, by its name.
inline std::map<std::string, std::string> values_at(const Location& checkpoint) {
  std::map<std::string, std::string> values;
  for (const Leaf& leaf : open_checkpoint(checkpoint).tree)
    values[join(leaf.path)] = text_of(read_tensor(leaf.tensor));
  return values;
}

// As safetensors, in a store of its own.
inline Location stored_in_memory(const Tree& tree, const std::string& path = "/source") {
  Location folder{std::make_shared<MemoryStore>(), path};
  const std::unique_ptr<Writer> writer = safetensors::make_writer(tree, {}, "");
  Staging staging({folder});
  writer->begin(staging);
  run(*writer, make_plan(*writer, {}), {});
  writer->finish({});
  staging.commit();
  return folder;
}

// Each tensor is one unit, and most of its values are rounded in bfloat16.
inline Location source_of_units(int count, std::uint64_t seed) {
  Random random(seed);
  Tree tree;
  for (int i = 0; i < count; ++i) {
    std::vector<float> values(32 * kKiB);
    for (float& value : values) value = static_cast<float>(random.between(0, 100'000));
    tree.push_back({parse_path(fmt::format("w{}", i)),
                    literal(DType::kFloat32, {std::ssize(values)}, std::as_bytes(std::span(values)))});
  }
  return stored_in_memory(tree);
}

inline constexpr Journal::Pace kAfterEachUnit{0, {}, {}};

}  // namespace tensorferry
