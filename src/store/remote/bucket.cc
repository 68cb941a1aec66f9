#include "store/remote/bucket.h"

#include <algorithm>

#include "core/error.h"
#include "core/lists.h"
#include "core/parallel.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/download.h"

namespace tensorferry::remote {
namespace {

// A conditional write gives up after it has lost this many races.
constexpr int kMostRaces = 32;
// This is less than a round trip to a store.
constexpr std::chrono::milliseconds kJustNow(1);
// Each object of a batch counts towards the bucket's rate of writes.
constexpr int kBatchesInFlight = 4;
// A page of a listing is worth asking for if it saves this many requests.
constexpr std::size_t kObjectsWorthAPage = 32;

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
                               const std::function<void(const HttpResponse&)>& check, Seen seen) {
  const bool deletes = request.method == "DELETE";
  std::atomic<bool>& is_unsupported = deletes ? refuses_conditional_delete_ : refuses_conditional_write_;
  int attempts = 0;
  const auto attempt = [&] {
    const bool is_conditional = precondition && !is_unsupported;
    // A server may hang up on a large body that it refuses, so a retry looks first too.
    const bool looks_first =
        attempts++ > 0 || !is_conditional || (deletes && !has_conditional_delete() && seen == Seen::kEarlier);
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

std::optional<Bucket::Content> Bucket::take_just_read(const std::string& key) {
  const std::scoped_lock lock(just_read_mutex_);
  std::optional<JustRead> read = std::exchange(just_read_, std::nullopt);
  if (!read || read->key != key || std::chrono::steady_clock::now() - read->time > kJustNow)
    return std::nullopt;
  return std::move(read->content);
}

// It reads even where a conditional create would do, as some servers ignore the condition.
bool Bucket::compare_and_swap(const std::string& key, const std::optional<std::string>& expected,
                              const std::optional<std::string>& wanted) {
  bool may_be_done = false;
  for (int race = 0; race < kMostRaces; ++race) {
    const std::optional<Content> known = take_just_read(key);
    const bool is_known = known && expected && known->bytes == expected && expected != wanted;
    const Content found = is_known ? *known : read_small(key, expected || may_be_done);
    if (found.bytes != expected) return may_be_done && found.bytes == wanted;
    if (expected == wanted) {
      const std::scoped_lock lock(just_read_mutex_);
      just_read_ = {key, found, std::chrono::steady_clock::now()};
      return true;
    }
    const Outcome outcome =
        wanted ? put_if(key, bytes_of(*wanted), found.tag) : remove_if(key, found.tag, Seen::kJustNow);
    if (outcome == Outcome::kDone) return true;
    may_be_done = may_be_done || outcome == Outcome::kUnmetOnRetry;
  }
  throw keeps_changing(key);
}

Bucket::Outcome Bucket::remove_if(const std::string& key, const Precondition& precondition, Seen seen) try {
  // The loser of a race must not remove a later object of this name.
  const bool may_race = precondition && has_unique_tags();
  return change("remove", key, {.method = "DELETE", .url = object_url(key), .may_race = may_race},
                precondition, {}, seen);
} catch (const Refused& refused) {
  if (refused.status != 404) throw;
  return Outcome::kUnmet;
}

void Bucket::remove(const Object& object, Seen seen) {
  std::ignore = remove_if(object.key, object.tag.empty() ? Precondition() : object.tag, seen);
}

// Returns those of `objects`, which are sorted, that a new listing shows unchanged. Returns nullopt if so
// many others lie among them that asking for each is cheaper.
std::optional<std::vector<Bucket::Object>> Bucket::still_as_seen(std::span<const Object> objects) {
  const std::string& first = objects.front().key;
  std::string prefix(first.begin(), std::ranges::mismatch(first, objects.back().key).in1);
  // A prefix must not end inside a character.
  while (!prefix.empty() && static_cast<unsigned char>(prefix.back()) >= 0x80) prefix.pop_back();
  std::vector<Object> unchanged;
  std::size_t pages_left = objects.size() / kObjectsWorthAPage + 1;
  bool is_complete = false;
  list(prefix, true, [&](const Page& page) {
    for (const Object& now : page.objects) {
      const auto seen = std::ranges::lower_bound(objects, now.key, {}, &Object::key);
      if (seen == objects.end() || seen->key != now.key) continue;
      if (seen->tag.empty() || now.tag.empty() || seen->tag == now.tag) unchanged.push_back(*seen);
    }
    is_complete =
        page.next.empty() || (!page.objects.empty() && page.objects.back().key >= objects.back().key);
    return !is_complete && --pages_left > 0;
  });
  return is_complete ? std::optional(std::move(unchanged)) : std::nullopt;
}

// Returns the objects that need a request of their own. That request also reports why one cannot be removed.
std::vector<Bucket::Object> Bucket::remove_together(std::span<const Object> objects, Seen seen) {
  std::vector<Object> left(objects.begin(), objects.end());
  if (objects.size() == 1 || refuses_batches_) return left;
  try {
    persist("remove", path_of(objects.front().key), [&] {
      const bool is_stale = std::exchange(seen, Seen::kEarlier) == Seen::kEarlier;
      const bool looks_first = is_stale && (!has_conditional_delete() || refuses_conditional_delete_);
      const std::optional<std::vector<Object>> present = looks_first ? still_as_seen(objects) : left;
      if (present) left = present->empty() ? *present : remove_batch(*present);
    });
  } catch (const Refused&) {
    refuses_batches_ = true;
  } catch (const Error& error) {
    // S3 demands an MD5 digest of a batch, which a machine in FIPS mode does not compute.
    if (error.kind() != Error::Kind::kInvalid) throw;
    refuses_batches_ = true;
  }
  return left;
}

void Bucket::remove_all(std::span<const Object> objects, Seen seen) {
  if (objects.size() == 1) return remove(objects.front(), seen);
  std::vector<Object> sorted(objects.begin(), objects.end());
  std::ranges::sort(sorted, {}, &Object::key);
  const std::size_t most = most_in_batch();
  std::vector<std::vector<Object>> left((sorted.size() + most - 1) / most);
  parallel_for(left.size(), kBatchesInFlight, [&](std::size_t i) {
    left[i] = remove_together(std::span(sorted).subspan(i * most, std::min(most, sorted.size() - i * most)),
                              left.size() == 1 ? seen : Seen::kEarlier);
  });
  std::vector<Object> singles;
  for (std::vector<Object>& each : left) append(singles, std::move(each));
  parallel_for(singles.size(), kRequestsInFlight, [&](std::size_t i) { remove(singles[i]); });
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
