#include "format/sidecar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "format/limits.h"
#include "kernel/checksum.h"

namespace tensorferry {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sidecar::File, size, head_size, head_crc, slab_elements, slab_crcs)

namespace {

constexpr int kVersion = 1;
constexpr std::int64_t kMaxSidecarBytes = 256 * kMiB;

std::uint32_t checksum_of(const nlohmann::json& content) { return crc32c(bytes_of(dump_json(content))); }

bool has_float(const nlohmann::json& value) {
  return value.is_structured() ? std::any_of(value.begin(), value.end(), has_float) : value.is_number_float();
}

}  // namespace

void Sidecar::record(const std::string& name, std::string_view content) {
  files[name] = {std::ssize(content), std::ssize(content), crc32c(bytes_of(content))};
}

const Sidecar::File* Sidecar::verify(const std::string& name, const Location& file, std::int64_t size,
                                     std::string_view head) const {
  const auto found = files.find(name);
  if (found == files.end() || found->second.size != size || found->second.head_size != std::ssize(head)) {
    return nullptr;
  }
  if (found->second.head_crc == crc32c(bytes_of(head))) return &found->second;
  throw advise(
      damaged("{}: its metadata fails the checksum that was recorded when it was written", file.shown()),
      "the file was damaged on a disk or in a copy.",
      fmt::format("restore it, or delete {} if you edited it on purpose", kSidecarFile));
}

std::string encode_sidecar(const Sidecar& sidecar) {
  nlohmann::json content{{"version", kVersion}, {"model", sidecar.model}, {"files", sidecar.files}};
  content["crc"] = checksum_of(content);
  std::string text = dump_json(content) + "\n";
  require_within(kMaxSidecarBytes, kSidecarFile, text);
  return text;
}

Sidecar read_sidecar(const Location& file) {
  if (!file.is_file()) return {};
  const auto unusable = [](const Error& error) {
    return advise(error, {},
                  "restore it, or delete it to read the checkpoint without its checksums and model record");
  };
  try {
    const nlohmann::json content = parse_json(file.read(kMaxSidecarBytes), file.shown());
    if (has_float(content.at("version"))) throw damaged("{} is malformed", file.shown());
    if (const std::int64_t version = content.at("version"); version > kVersion) {
      throw advise(invalid("{} has the format version {}, and this release reads up to {}", file.shown(),
                           version, kVersion),
                   {}, "upgrade tensorferry");
    }
    if (has_float(content.at("files"))) throw damaged("{} is malformed", file.shown());
    Sidecar sidecar{content.at("model"), content.at("files")};
    const nlohmann::json known{{"version", kVersion}, {"model", sidecar.model}, {"files", sidecar.files}};
    if (content.at("crc") != checksum_of(known)) throw damaged("{} fails its own checksum", file.shown());
    return sidecar;
  } catch (const nlohmann::json::exception&) {
    throw unusable(damaged("{} is malformed", file.shown()));
  } catch (const Error& error) {
    throw error.kind() == Error::Kind::kDamaged ? unusable(error) : error;
  }
}

}  // namespace tensorferry
