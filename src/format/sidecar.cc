#include "format/sidecar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "format/limits.h"
#include "kernel/checksum.h"

namespace tensorferry {

static void to_json(nlohmann::json& fields, const Sidecar::File& file) {
  fields = {{"size", file.size}};
  if (file.head_size > 0) fields.update({{"head_size", file.head_size}, {"head_crc", file.head_crc}});
  if (!file.slab_elements.empty())
    fields.update({{"slab_elements", file.slab_elements}, {"slab_crcs", file.slab_crcs}});
}

static void from_json(const nlohmann::json& fields, Sidecar::File& file) {
  file = {fields.at("size"), fields.value("head_size", file.head_size),
          fields.value("head_crc", file.head_crc), fields.value("slab_elements", file.slab_elements),
          fields.value("slab_crcs", file.slab_crcs)};
}

namespace {

constexpr std::int64_t kMaxSidecarBytes = 256 * kMiB;

std::uint32_t checksum_of(const nlohmann::json& content) { return crc32c(bytes_of(dump_json(content))); }

bool holds_only_counts(const nlohmann::json& value) {
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), holds_only_counts);
  return value.is_number_unsigned() && value.get<std::uint64_t>() <= kMaxTensorBytes;
}

Error not_as_recorded(const Error& error) {
  return advise(error, "the file was damaged on a disk or in a copy, or is from another save.",
                fmt::format("restore it, or delete {} if you changed it on purpose", kSidecarFile));
}

Error unusable_sidecar(std::string_view problem) {
  return advise(damaged("{}", problem), {},
                "restore it, or delete it to read the checkpoint without its checksums and model record");
}

// Verifies the sidecar's own checksum, and returns its other fields.
nlohmann::json verified_fields(const Location& file) try {
  nlohmann::json content = parse_json(file.read(kMaxSidecarBytes), file.shown());
  const nlohmann::json crc = content.at("crc");
  content.erase("crc");
  if (crc != checksum_of(content)) throw damaged("{} fails its own checksum", file.shown());
  return content;
} catch (const Error& error) {
  const bool is_bad = error.kind() == Error::Kind::kDamaged || error.kind() == Error::Kind::kInvalid;
  throw is_bad ? unusable_sidecar(error.problem()) : error;
}

}  // namespace

void Sidecar::File::require_size(const Location& file, std::int64_t found) const {
  if (found == size) return;
  throw not_as_recorded(damaged("{} has {} bytes, and was written with {}", file.shown(), found, size));
}

void Sidecar::File::require_crc(const Location& file, std::uint32_t found) const {
  if (found == head_crc) return;
  throw not_as_recorded(damaged("{} fails the checksum that was recorded when it was written", file.shown()));
}

void Sidecar::record(const std::string& name, std::string_view content) {
  files[name] = {std::ssize(content), std::ssize(content), crc32c(bytes_of(content))};
}

const Sidecar::File* Sidecar::find(const std::string& name) const {
  const auto found = files.find(name);
  return found == files.end() ? nullptr : &found->second;
}

std::optional<std::string> Sidecar::read(const std::string& name, const Location& file,
                                         std::int64_t limit) const {
  const File* record = find(name);
  if (record == nullptr)
    return !is_complete() && file.is_file() ? std::optional(file.read(limit)) : std::nullopt;
  std::string content = recorded_file(file, *record).read(limit);
  record->require_crc(file, crc32c(bytes_of(content)));
  return content;
}

Extent recorded_file(const Location& file, const Sidecar::File& record) {
  Extent found = whole_file(file).value_or(Extent{std::make_shared<FileRef>(file, std::nullopt)});
  found.require();
  record.require_size(file, found.length);
  return found;
}

std::string encode_sidecar(const Sidecar& sidecar) {
  nlohmann::json content{{"version", Sidecar::kVersion}, {"model", sidecar.model}, {"files", sidecar.files}};
  if (!sidecar.id.empty()) content["id"] = sidecar.id;
  if (!sidecar.chunks.empty()) content["chunks"] = sidecar.chunks;
  content["crc"] = checksum_of(content);
  std::string text = dump_json(content) + "\n";
  require_within(kMaxSidecarBytes, kSidecarFile, text);
  return text;
}

Sidecar read_sidecar(const Location& file) {
  if (!file.is_file()) return {.version = 0};
  const auto malformed = [&] { return unusable_sidecar(file.shown() + " is malformed"); };
  try {
    const nlohmann::json content = verified_fields(file);
    const nlohmann::json& version = content.at("version");
    if (!version.is_number_unsigned() || version == 0 || !holds_only_counts(version)) throw malformed();
    if (version > Sidecar::kVersion) {
      throw advise(invalid("{} has the format version {}, and this release reads up to {}", file.shown(),
                           version.get<std::int64_t>(), Sidecar::kVersion),
                   {}, "upgrade tensorferry");
    }
    if (!holds_only_counts(content.at("files"))) throw malformed();
    Sidecar sidecar{content.at("model"), content.at("files"), content.value("id", ""),
                    content.value("chunks", ""), version};
    for (const auto& [name, record] : sidecar.files) {
      if (stays_inside(std::string_view(name).substr(name.starts_with(kInStep) ? kInStep.size() : 0)))
        continue;
      throw unusable_sidecar(fmt::format("{} lists '{}', which would lead outside the checkpoint",
                                         file.shown(), printable(name)));
    }
    return sidecar;
  } catch (const nlohmann::json::exception&) {
    throw malformed();
  }
}

}  // namespace tensorferry
