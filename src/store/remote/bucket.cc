#include "store/remote/bucket.h"

#include <algorithm>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/download.h"

namespace tensorferry::remote {
namespace {

// A conditional write gives up after it has lost this many races.
constexpr int kMostRaces = 32;

}  // namespace

Entry Bucket::Object::entry() const { return tagged_file(key.substr(key.rfind('/') + 1), size, tag); }

bool Bucket::is_below(const std::string& key, const std::string& prefix) {
  return key.starts_with(prefix) && ("/" + key + "/").find("/../") == std::string::npos;
}

void Bucket::list(const std::string& prefix, bool deep, const std::function<bool(const Page&)>& visit) {
  Pages pages(path_of(prefix));
  for (std::string token; pages.goes_on(token);) {
    Page page = list_page(prefix, deep, token);
    std::erase_if(page.objects, [&](const Object& object) { return !is_below(object.key, prefix); });
    if (!visit(page)) return;
    token = page.next;
  }
}

std::vector<Bucket::Object> Bucket::list_all(const std::string& prefix) {
  std::vector<Object> objects;
  list(prefix, true, [&](const Page& page) {
    objects.insert(objects.end(), page.objects.begin(), page.objects.end());
    return true;
  });
  return objects;
}

// One listing distinguishes a file, a folder, an absent key and an absent bucket.
Bucket::Listed Bucket::listed(const std::string& key) {
  const std::string folder = key + "/";
  Listed found;
  list(key, false, [&](const Page& page) {
    bool is_past = false;
    for (const Object& object : page.objects) {
      if (object.key == key) found.file = object;
      if (object.key == folder) found.is_folder = true;
      is_past = is_past || object.key >= folder;
    }
    return !is_past;
  });
  return found;
}

std::optional<Entry> Bucket::stat(const std::string& key) {
  Listed found;
  if (is_forbidden([&] { found = listed(key); })) {
    // A policy that grants "team/*" allows a listing of "team/", but not of "team".
    list(key + "/", false, [&](const Page& page) {
      found.is_folder = !page.objects.empty();
      return !found.is_folder;
    });
    if (!found.is_folder)
      std::ignore = is_forbidden([&] { persist("find", path_of(key), [&] { found.file = head(key); }); });
  }
  if (found.is_folder) return Entry{key.substr(key.rfind('/') + 1), true};
  return found.file ? std::optional(found.file->entry()) : std::nullopt;
}

std::optional<Bucket::Object> Bucket::find(const std::string& key) {
  std::optional<Object> object;
  // S3 admits that an object is absent only to those who may list the entire bucket.
  if (is_forbidden([&] { persist("find", path_of(key), [&] { object = head(key); }); }))
    return listed(key).file;
  return object;
}

std::unique_ptr<InputFile> Bucket::download(const std::string& key, const Entry& seen) {
  return open_download(
      {shared_from_this(), download_url(key), path_of(key), seen, version_header(), [this, key] {
         const std::optional<Object> object = listed(key).file;
         return object ? std::optional(object->entry()) : std::nullopt;
       }});
}

// Returns whether the precondition `tag` may hold for `key`. It is also true if the server does not tell.
bool Bucket::may_hold(const std::string& key, const std::string& tag) {
  std::optional<Object> object;
  if (is_forbidden([&] { object = head(key); })) return true;
  return object ? !tag.empty() && (object->tag == tag || object->tag.empty()) : tag.empty();
}

Bucket::Outcome Bucket::change(std::string_view action, const std::string& key, const HttpRequest& request,
                               const Precondition& precondition,
                               const std::function<void(const HttpResponse&)>& check) {
  const bool deletes = request.method == "DELETE";
  std::atomic<bool>& is_unsupported = deletes ? refuses_conditional_delete_ : refuses_conditional_write_;
  int attempts = 0;
  const auto attempt = [&] {
    const bool is_conditional = precondition && !is_unsupported;
    // A server may hang up on a large body that it refuses, so a retry looks first too.
    const bool looks_first = attempts++ > 0 || !is_conditional || (deletes && !has_conditional_delete());
    if (precondition && looks_first && !may_hold(key, *precondition)) return false;
    HttpRequest whole = request;
    if (precondition && is_conditional) add_precondition(whole, *precondition);
    try {
      const HttpResponse response = open(whole)->take();
      if (check) check(response);
      return true;
    } catch (const Refused& refused) {
      if (!precondition) throw;
      if (refused.status == 412 || (refused.status == 404 && !may_hold(key, *precondition))) return false;
      if (refused.status != 501 || !is_conditional) throw;
      is_unsupported = true;
      throw Setback(refused.what());
    }
  };
  bool is_done = false;
  persist(action, path_of(key), [&] { is_done = attempt(); });
  if (is_done) return Outcome::kDone;
  return attempts > 1 ? Outcome::kUnmetOnRetry : Outcome::kUnmet;
}

void Bucket::write_approved(const std::string& key, const Approval& approve,
                            const std::function<Outcome(const Precondition&)>& write,
                            const std::function<bool(const Object&)>& is_ours) {
  Precondition precondition = approve ? Precondition("") : std::nullopt;
  bool may_be_done = false;
  for (int race = 0; race < kMostRaces; ++race) {
    const Outcome outcome = write(precondition);
    if (outcome == Outcome::kDone) return;
    may_be_done = may_be_done || outcome == Outcome::kUnmetOnRetry;
    const std::optional<Object> found = find(key);
    precondition = "";
    if (!found) continue;
    if (may_be_done && is_ours(*found)) return;
    approve(found->entry());
    precondition = found->tag.empty() ? Precondition() : found->tag;
  }
  throw keeps_changing(key);
}

bool Bucket::has_content(const Object& object, Bytes content) {
  if (object.size != std::ssize(content)) return false;
  const std::unique_ptr<InputFile> file = download(object.key, object.entry());
  const std::unique_ptr<InputFile> stream = file->stream(0, object.size);
  std::vector<std::byte> piece;
  for (std::int64_t offset = 0; offset < object.size; offset += std::ssize(piece)) {
    piece.resize(std::min(object.size - offset, 256 * kKiB));
    stream->read(offset, piece);
    if (!std::ranges::equal(piece, content.subspan(offset, piece.size()))) return false;
  }
  return true;
}

void Bucket::put(const std::string& key, Bytes content, const Approval& approve) {
  write_approved(
      key, approve, [&](const Precondition& precondition) { return put_if(key, content, precondition); },
      [&](const Object& found) { return has_content(found, content); });
}

// Reads a small object. If it `is_expected`, its absence counts only after a second request confirms it.
Bucket::Content Bucket::read_small(const std::string& key, bool is_expected) {
  Content content;
  persist("read", path_of(key), [&] {
    try {
      HttpResponse response = open({.url = download_url(key)})->take();
      content = {std::move(response.body), bare_tag(response.header(version_header()))};
    } catch (const Refused& refused) {
      if (refused.status == 404 && is_expected && find(key)) throw Setback(first_line(refused));
      if (refused.status != 404 && (refused.status != 403 || find(key))) throw;
    }
  });
  // An emulator may leave the header out.
  if (content.bytes && content.tag.empty()) content.tag = find(key).value_or(Object()).tag;
  return content;
}

// It reads even where a conditional create would do, as some servers ignore the condition.
bool Bucket::compare_and_swap(const std::string& key, const std::optional<std::string>& expected,
                              const std::optional<std::string>& wanted) {
  bool may_be_done = false;
  for (int race = 0; race < kMostRaces; ++race) {
    const Content found = read_small(key, expected || may_be_done);
    if (found.bytes != expected) return may_be_done && found.bytes == wanted;
    if (expected == wanted) return true;
    const Outcome outcome = wanted ? put_if(key, bytes_of(*wanted), found.tag) : remove_if(key, found.tag);
    if (outcome == Outcome::kDone) return true;
    may_be_done = may_be_done || outcome == Outcome::kUnmetOnRetry;
  }
  throw keeps_changing(key);
}

Bucket::Outcome Bucket::remove_if(const std::string& key, const Precondition& precondition) try {
  return change("remove", key, {"DELETE", object_url(key)}, precondition);
} catch (const Refused& refused) {
  if (refused.status != 404) throw;
  return Outcome::kUnmet;
}

void Bucket::remove(const Object& object) {
  std::ignore = remove_if(object.key, object.tag.empty() ? Precondition() : object.tag);
}

void Bucket::remove_all(std::span<const Object> objects) {
  parallel_for(objects.size(), kRequestsInFlight, [&](std::size_t i) { remove(objects[i]); });
}

void Bucket::remove_empty(const std::string& prefix) try {
  // In this order, all that is below a placeholder comes just before it.
  std::vector<Object> objects = list_all(prefix);
  std::ranges::sort(objects, std::greater(), &Object::key);
  std::string last_file;
  for (const Object& object : objects) {
    if (!object.key.ends_with('/') || object.size > 0) {
      last_file = object.key;
    } else if (!last_file.starts_with(object.key)) {
      remove(object);
    }
  }
  remove_real_folders(prefix);
} catch (const Error& error) {
  if (error.kind() == Error::Kind::kCancelled) throw;
}

Error Bucket::keeps_changing(const std::string& key) const {
  return io_error("cannot write {}: the server keeps answering that it has changed", printable(path_of(key)));
}

Error Bucket::upload_dropped(const Upload& upload) const {
  return advise(io_error("cannot finish {}: its upload has been dropped", printable(path_of(upload.key))),
                "another job writes the same file, or a lifecycle rule has removed the parts.");
}

}  // namespace tensorferry::remote
