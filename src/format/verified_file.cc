#include "format/verified_file.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/stream.h"
#include "kernel/checksum.h"
#include "store/scratch.h"

namespace tensorferry {
namespace {

// Serves one file from a verified copy, so that no caller sees a byte before the checksum has passed.
class VerifyingStore final : public Store {
 public:
  VerifyingStore(Location file, Sidecar::File record, std::optional<Entry> seen)
      : file_(std::move(file)), record_(std::move(record)), seen_(std::move(seen)) {}

  [[nodiscard]] Traits traits() const override {
    Traits traits = file_.store->traits();
    traits.is_writable = false;
    return traits;
  }

  std::unique_ptr<InputFile> open(const std::string& path) override {
    return path == file_.path ? with_second_read([&] { return verified_copy(); }) : file_.store->open(path);
  }

  std::optional<Entry> stat(const std::string& path) override { return file_.store->stat(path); }
  std::vector<Entry> list(const std::string& folder) override { return file_.store->list(folder); }
  [[nodiscard]] std::string root() const override { return file_.store->root(); }
  std::string resolve(const std::string& path) override { return file_.store->resolve(path); }
  std::optional<std::int64_t> free_bytes(const std::string&) override { return std::nullopt; }

  std::unique_ptr<OutputFile> create(const std::string&, std::int64_t) override { throw read_only(); }
  std::unique_ptr<OutputFile> join(const std::string&, std::int64_t) override { throw read_only(); }
  void remove(const std::string&) override { throw read_only(); }
  void sync(const std::string&) override { throw read_only(); }

 private:
  static constexpr std::int64_t kInMemoryBytes = 4 * kMiB;

  [[nodiscard]] Error read_only() const { return invalid("{} can only be read", file_.shown()); }

  [[nodiscard]] std::unique_ptr<InputFile> verified_copy() const {
    const std::optional<Entry> seen = seen_ ? seen_ : file_.stat();
    const OpenFile file = FileRef(file_, seen && seen->is_folder ? std::nullopt : seen).open();
    record_.require_size(file_, file->entry().size);
    const std::unique_ptr<Stream> stream = file_stream(file, 0, record_.size, std::nullopt);
    auto copy = std::make_unique<Scratch>(kInMemoryBytes);
    std::vector<std::byte> buffer(std::clamp<std::int64_t>(record_.size, 1, kMiB));
    std::uint32_t crc = 0;
    while (const std::int64_t count = stream->read_some(buffer)) {
      const Bytes piece = Bytes(buffer).first(count);
      crc = crc32c(piece, crc);
      copy->append(piece);
    }
    if (crc != record_.head_crc) file_.store->drop_cache();
    record_.require_crc(file_, crc);
    return copy;
  }

  Location file_;
  Sidecar::File record_;
  std::optional<Entry> seen_;  // the file as it was when the checkpoint was opened
};

}  // namespace

Location verified_file(const Location& file, const Sidecar::File& record) {
  return verified_file(file, record, file.stat());
}

Location verified_file(const Location& file, const Sidecar::File& record, std::optional<Entry> seen) {
  return {std::make_shared<VerifyingStore>(file, record, std::move(seen)), file.path};
}

ModelFiles carried_files(const Location& folder, const Sidecar& sidecar, std::vector<std::string>& notes) {
  const std::string prefix = std::string(kCarriedFolder) + "/";
  ModelFiles recorded;
  for (const auto& [name, record] : sidecar.files) {
    if (name.starts_with(prefix)) recorded[name.substr(prefix.size())] = verified_file(folder / name, record);
  }
  ModelFiles found = find_model_files(folder / kCarriedFolder);
  if (recorded.empty()) return found;
  std::vector<std::string> strays;
  for (const auto& [name, file] : found) {
    if (!recorded.contains(name)) strays.push_back(prefix + name);
  }
  if (!strays.empty())
    notes.push_back("not used, as they were not written with the checkpoint: " + listed(strays));
  return recorded;
}

}  // namespace tensorferry
