// The checkpoint formats. An input is a folder: each file is "\n@@", its name, a newline and its content.
#include <blosc.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "../unit/memory_store.h"
#include "core/json.h"
#include "format/any/open.h"
#include "format/ocdbt/constants.h"
#include "format/ocdbt/database.h"
#include "format/orbax/names.h"
#include "format/orbax/tree_metadata.h"
#include "format/sidecar.h"
#include "format/zarr/array.h"
#include "kernel/checksum.h"
#include "ops/verify/reference.h"
#include "target.h"
#include "view/gather.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry::fuzz {
namespace {

template <class T>
void overwrite(std::string& content, std::size_t at, T value) {
  std::memcpy(&content[at], &value, sizeof value);
}

void mend_crc(std::string& content, std::size_t start, std::size_t length) {
  if (length < 4) return;
  overwrite(content, start + length - 4, crc32c(bytes_of(content).subspan(start, length - 4)));
}

// Repairs what would stop a mutation at the door: lengths and checksums.
using Repair = std::function<void(const std::string& name, std::string& content)>;

void use_folder(const std::string& bytes, const Repair& repair,
                const std::function<void(const Location&)>& use) {
  constexpr std::string_view kMark = "\n@@";
  const Location folder{std::make_shared<MemoryStore>(), "/folder"};
  try {
    for (std::size_t at = bytes.find(kMark); at != std::string::npos;) {
      const std::size_t start = at + kMark.size();
      at = bytes.find(kMark, start);
      std::string content = bytes.substr(start, at - start);
      const std::string name = content.substr(0, content.find('\n'));
      content.erase(0, name.size() + 1);
      repair(name, content);
      put(folder / name, content);
    }
    use(folder);
  } catch (const Error& error) {
    const std::string_view said = error.what();
    ensure(std::ranges::none_of(said, [](unsigned char c) { return c < ' ' && c != '\n'; }),
           "an error holds a control character");
    throw;
  }
}

// All of a small tensor, and the two far corners of any.
void read_some(const Tensor& tensor) {
  if (tensor.bytes() == 0) return;
  for (const Source* source : sources_of(tensor)) {
    if (source->grid().size() > 256) continue;
    std::ignore = source->survey();
    if (tensor.bytes() <= 128 * kKiB) return void(read_tensor(tensor));
  }
  std::array<std::byte, 16> element{};
  Box corner = whole(Shape(tensor.rank(), 1));
  read_box(tensor, corner, element.data());
  std::ranges::transform(tensor.shape(), corner.origin.begin(), [](std::int64_t size) { return size - 1; });
  read_box(tensor, corner, element.data());
}

// Reads the tensors, and sees that a tree which can be written as Orbax comes back with the same paths.
void use_checkpoint(const Location& folder) {
  const Tree tree = open_checkpoint(folder).tree;
  for (const Tensor& tensor : tensors_of(tree)) read_some(tensor);
  orbax::require_distinct_names(tree, false);
  std::string text = orbax::encode_tree(tree, true, true).at(orbax::kTreeFile);
  text.reserve(text.size() + kReadSlack);
  ensure(std::ranges::equal(orbax::decode_tree(text).leaves, tree, {}, &Leaf::path, &Leaf::path),
         "a tree's paths do not come back");
}

// A safetensors file may be given as its header, a newline and its data, and a sidecar without its checksum.
void mend_json(const std::string& name, std::string& content) {
  if (name.ends_with(".safetensors") && content.starts_with('{')) {
    const std::uint64_t length = std::min(content.find('\n'), content.size());
    overwrite(content.erase(length, 1).insert(0, sizeof length, '\0'), 0, length);
  } else if (name.ends_with(kSidecarFile)) {
    nlohmann::json sidecar = parse_json(content, "the sidecar");
    if (!sidecar.is_object()) return;
    sidecar.emplace("crc", crc32c(bytes_of(dump_json(sidecar))));
    content = dump_json(sidecar);
  }
}

const Target kSafetensors("safetensors",
                          [](const std::string& bytes) { use_folder(bytes, mend_json, use_checkpoint); });

const Target kMsgpack("msgpack", [](const std::string& bytes) {
  use_folder("\n@@checkpoint\n" + bytes, mend_json, use_checkpoint);
});

const Target kLogits("logits", [](const std::string& bytes) {
  std::string content = bytes;
  if (content.starts_with(R"({"input_ids")")) mend_json(".safetensors", content);
  const Location file{std::make_shared<MemoryStore>(), "/logits"};
  put(file, content);
  const Recording recording = open_recording(file, kMiB);
  ensure(recording.logits.shape()[0] == std::ssize(recording.ids) &&
         recording.positions.size() == recording.ids.size());
  std::ignore = read_tensor(recording.logits);
  if (recording.states) std::ignore = read_tensor(recording.states);
});

// The manifest fills its file, and so does the file `node`, which is decoded apart from any tree.
void mend_ocdbt(const std::string& name, std::string& content) {
  const bool is_alone = name == ocdbt::kManifestFile || name == "node";
  const std::string_view magic = name == ocdbt::kManifestFile ? ocdbt::kManifestMagic : ocdbt::kNodeMagic;
  for (std::size_t at = content.find(magic); at != std::string::npos; at = content.find(magic, at + 1)) {
    const std::uint64_t room = content.size() - at;
    if (room < ocdbt::kHeaderBytes) return;
    if (is_alone) overwrite(content, at + magic.size(), room);
    std::uint64_t length = 0;
    std::memcpy(&length, &content[at + magic.size()], sizeof length);
    mend_crc(content, at, std::min(length, room));
  }
}

const Target kOcdbt("ocdbt", [](const std::string& bytes) {
  use_folder(bytes, mend_ocdbt, [](const Location& folder) {
    if (const std::optional<Extent> node = whole_file(folder / "node"); node && node->length > 14) {
      const int height = static_cast<unsigned char>(node->read(kGiB)[ocdbt::kHeaderBytes]);
      put(folder / ocdbt::kManifestFile,
          ocdbt::encode_manifest("node", ocdbt::Reference{0, 0, node->length}, height, {}));
    }
    const auto values = ocdbt::open_database(folder, 64);
    for (const char* key : {"", "a", "key/0", "key/3", "key/7"}) {
      if (const std::optional<Extent> value = values->find(key)) std::ignore = value->read(kMiB);
    }
  });
});

const Target kOrbax("orbax", [](const std::string& bytes) {
  const auto repair = [](const std::string& name, std::string& content) {
    mend_json(name, content);
    mend_ocdbt(name, content);
  };
  use_folder(bytes, repair, use_checkpoint);
});

// We take a frame apart into its blocks, and must get what libblosc gets from the whole.
void compare_with_libblosc(const Tensor& tensor, const std::string& frame) {
  const auto ours = read_tensor(tensor);
  std::size_t size = 0;
  if (blosc_cbuffer_validate(frame.data(), frame.size(), &size) != 0 || size != ours.size()) return;
  auto theirs = ours;
  if (blosc_decompress_ctx(frame.data(), theirs.data(), size, 1) == std::ssize(ours))
    ensure(ours == theirs, "libblosc decodes other bytes");
}

// The first file is the array's metadata.
const Target kZarr("zarr", [](const std::string& bytes) {
  std::optional<zarr::Metadata> metadata;
  std::string frame;
  const auto repair = [&](const std::string& name, std::string& content) {
    if (!metadata) return void(metadata = zarr::decode_metadata(content));
    if (metadata->sharded) return;
    if (metadata->blosc && content.size() >= 16)
      overwrite<std::uint32_t>(content, 12, content.size() - (metadata->crc ? 4 : 0));
    if (metadata->crc) mend_crc(content, 0, content.size());
    if (metadata->blosc && name == zarr::chunk_key(*metadata, Shape(metadata->chunks.shape.size())))
      frame = content.substr(0, content.size() - (metadata->crc ? 4 : 0));
  };
  use_folder(bytes, repair, [&](const Location& folder) {
    if (!metadata) throw invalid("there is no array");
    const Tensor tensor =
        stored(zarr::open_array(std::make_shared<FolderValues>(folder), "", *metadata, false));
    read_some(tensor);
    if (!frame.empty() && metadata->chunks.cell == tensor.shape() && tensor.bytes() <= 128 * kKiB)
      compare_with_libblosc(tensor, frame);
  });
});

}  // namespace
}  // namespace tensorferry::fuzz
