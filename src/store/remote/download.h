// A file that is read with ranged requests.
#pragma once
#include "store/remote/service.h"
#include "store/store.h"

namespace tensorferry::remote {

// What every remote store has in common.
inline constexpr int kRequestsInFlight = 32;

// An ETag without its quotes, in which a listing and a header may differ.
[[nodiscard]] std::string bare_tag(std::string_view tag);
// The entry of a file whose version is `tag`: a bare ETag, a generation or a commit.
[[nodiscard]] Entry tagged_file(std::string name, std::int64_t size, std::string tag);

struct Download {
  std::shared_ptr<Service> service;
  std::string url;
  std::string path;  // for messages
  Entry entry;
  // The header in which an answer tells the file's version. Empty for a file that cannot change.
  std::string version_header;
  // The file as it is now. It is asked after each answer that lacks that header, and after a 404. Empty for a
  // file that cannot change.
  std::function<std::optional<Entry>()> look_again;
};

// A read goes on where a broken connection left it, and throws Error if the file is no longer `entry`.
[[nodiscard]] std::unique_ptr<InputFile> open_download(Download download);

}  // namespace tensorferry::remote
