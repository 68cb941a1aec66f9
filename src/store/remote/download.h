// A file that is read with ranged requests.
#pragma once
#include "store/remote/service.h"
#include "store/store.h"

namespace tensorferry::remote {

// Every remote store keeps this many requests in flight.
inline constexpr int kRequestsInFlight = 32;

// Returns an ETag without its quotes, in which a listing and a header may differ.
[[nodiscard]] std::string bare_tag(std::string_view tag);
// Returns the entry of a file whose version is `tag`: a bare ETag, a generation or a commit.
[[nodiscard]] Entry tagged_file(std::string name, std::int64_t size, std::string tag);

struct Download {
  std::shared_ptr<Service> service;
  std::string url;
  std::string path;  // for messages
  Entry entry;
  // The response header that gives the file's version. It is empty for a file that cannot change.
  std::string version_header;
  // Returns the file as it is now. It is called after each response that lacks that header, and after a 404.
  // It is empty for a file that cannot change.
  std::function<std::optional<Entry>()> look_again;
};

// A read resumes where a broken connection stopped, and throws Error if the file is no longer `entry`.
[[nodiscard]] std::unique_ptr<InputFile> open_download(Download download);

}  // namespace tensorferry::remote
