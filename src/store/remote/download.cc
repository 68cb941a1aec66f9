#include "store/remote/download.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "store/lazy_snapshot.h"

namespace tensorferry::remote {
namespace {

std::uint64_t version_of(std::string_view tag) { return XXH3_64bits(tag.data(), tag.size()); }

// The listed size is that of the compressed bytes, and Cloud Storage unpacks them and ignores the range.
void require_plain(const HttpResponse& response) {
  for (const char* name : {"content-encoding", "x-goog-stored-content-encoding"}) {
    if (response.header(name).find("gzip") == std::string::npos) continue;
    throw advise(Error(Error::Kind::kIo, "it is stored with Content-Encoding: gzip"), {},
                 "upload it again uncompressed: without -z, -Z or --gzip-local");
  }
}

// Serves reads that go forward through one range from a single response.
class Stretch final : public InputFile {
 public:
  Stretch(const Download& download, std::int64_t end)
      : download_(download), wanted_end_(std::min(end, download.entry.size)) {}

  [[nodiscard]] const Entry& entry() const override { return download_.entry; }

  void read(std::int64_t offset, MutableBytes out) const override {
    if (std::ssize(out) > entry().size - offset) {
      throw damaged("{} ends at byte {}, and {} are needed", printable(download_.path), entry().size,
                    offset + std::ssize(out));
    }
    const std::int64_t end = offset + std::ssize(out);
    if (offset < position_ || offset - position_ > kRemoteRunBytes || end > answer_end_) answer_.reset();
    // The count of attempts starts over after each read that makes progress.
    while (!out.empty()) {
      bool is_removed = false;
      download_.service->persist("read", download_.path, [&] {
        std::unique_ptr<HttpCall> answer =
            answer_ ? std::move(answer_) : ask(offset, std::max(end, wanted_end_));
        is_removed = !answer;
        if (is_removed) return;
        skip_to(offset, *answer);
        const std::int64_t count = receive(*answer, out);
        offset += count;
        out = out.subspan(count);
        if (position_ < answer_end_) answer_ = std::move(answer);
      });
      if (is_removed) throw removed_while_read(download_.path);
    }
    if (answer_ || !std::exchange(is_unvouched_, false)) return;
    const std::optional<Entry> now = download_.look_again();
    if (!now) throw removed_while_read(download_.path);
    if (now->version != entry().version) throw changed_while_read(download_.path);
  }

 private:
  // Returns null if the file is gone.
  std::unique_ptr<HttpCall> ask(std::int64_t offset, std::int64_t end) const {
    const std::string range = fmt::format("{}-{}", offset, end - 1);
    std::unique_ptr<HttpCall> answer =
        download_.service->open({.url = download_.url, .headers = {{"range", "bytes=" + range}}}, {404, 416});
    const HttpResponse& response = answer->response();
    if (response.status == 404) {
      // One 404 is not trusted. A file that has no look_again is requested a second time.
      const bool is_there =
          download_.look_again ? download_.look_again().has_value() : !std::exchange(was_missed_, true);
      if (is_there) throw Setback("the server answers 404, although it lists the file");
      return nullptr;
    }
    require_plain(response);
    const std::string tag = response.header(download_.version_header);
    // A server may ignore the range, and send the entire file.
    const bool is_whole = response.status == 200;
    const bool fits =
        is_whole ? parse_index(response.header("content-length")).value_or(entry().size) == entry().size
                 : response.header("content-range") == fmt::format("bytes {}/{}", range, entry().size);
    const bool has_version = entry().version != kAnyVersion;
    if (!fits || (has_version && !tag.empty() && version_of(bare_tag(tag)) != entry().version))
      throw Error(Error::Kind::kIo, "it changed while it was being read");
    is_unvouched_ = is_unvouched_ || (has_version && tag.empty() && !download_.version_header.empty());
    position_ = is_whole ? 0 : offset;
    answer_end_ = end;
    return answer;
  }

  std::int64_t receive(HttpCall& answer, MutableBytes out) const {
    const std::int64_t count = answer.read_some(out);
    if (count == 0) throw Setback("the answer is cut short");
    position_ += count;
    return count;
  }

  void skip_to(std::int64_t offset, HttpCall& answer) const {
    std::array<std::byte, 64 * kKiB> dropped;
    while (position_ < offset)
      receive(answer, std::span(dropped).first(std::min(offset - position_, std::ssize(dropped))));
  }

  const Download& download_;
  std::int64_t wanted_end_;
  mutable std::unique_ptr<HttpCall> answer_;
  mutable std::int64_t position_ = 0;
  mutable std::int64_t answer_end_ = 0;
  mutable bool was_missed_ = false;
  mutable bool is_unvouched_ = false;  // a response did not give the file's version
};

class RemoteFile final : public InputFile {
 public:
  explicit RemoteFile(Download download) : download_(std::move(download)) {}

  [[nodiscard]] const Entry& entry() const override { return download_.entry; }
  void read(std::int64_t offset, MutableBytes out) const override { Stretch(download_, 0).read(offset, out); }
  [[nodiscard]] std::unique_ptr<InputFile> stream(std::int64_t offset, std::int64_t length) const override {
    return std::make_unique<Stretch>(download_, offset + length);
  }

 private:
  Download download_;
};

}  // namespace

std::string bare_tag(std::string_view tag) {
  if (tag.starts_with("W/")) tag.remove_prefix(2);
  if (tag.size() > 1 && tag.starts_with('"')) tag = tag.substr(1, tag.size() - 2);
  return std::string(tag);
}

Entry tagged_file(std::string name, std::int64_t size, std::string tag) {
  const std::uint64_t version = version_of(tag);
  return {.name = std::move(name), .size = size, .version = version, .tag = std::move(tag)};
}

std::unique_ptr<InputFile> open_download(Download download) {
  return std::make_unique<RemoteFile>(std::move(download));
}

}  // namespace tensorferry::remote
