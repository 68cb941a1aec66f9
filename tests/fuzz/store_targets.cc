// In both targets, the first byte of the input picks the parser.
#include "../unit/fault_store.h"
#include "../unit/outputs.h"
#include "format/any/open.h"
#include "kernel/checksum.h"
#include "store/remote/answers.h"
#include "store/remote/credential_formats.h"
#include "store/remote/listing.h"
#include "target.h"

namespace tensorferry::fuzz {
namespace {

std::string sealed(const std::string& page, std::uint32_t seed) {
  return fmt::format("{:08x}\n{}", crc32c(bytes_of(page), seed), page);
}

// Kills a conversion once its journal has two units, puts `text` on one of its pages, and resumes it.
void resume_with(const OutputKind& kind, int page, const std::string& text) {
  static const Location source = source_of_units(3, 1);
  const auto disk = std::make_shared<MemoryStore>(kDisk);
  const auto failing = std::make_shared<FaultStore>(disk);
  ConvertOptions options{.to = kind.to, .dtype = "bfloat16", .resume = true, .orbax = kind.orbax};
  options.resources = {.memory = 32 * kMiB, .threads = 1};
  int units = 0;
  options.resources.progress = [&](auto, auto) {
    if (++units == 2) failing->fail_after(0, FaultStore::Fault::kKill);
  };
  try {
    convert(source, {failing, kind.path}, options, nullptr, kAfterEachUnit);
  } catch (const Error&) {
    ensure(units == 2);
  }
  const Location output{disk, kind.path};
  const Location journal = Staging::find_earlier({output}).value_or(Staging::Earlier{output}).journal;
  const std::string first = (journal / "0").read(kMiB).substr(sealed("", 0).size());
  put(journal / std::to_string(page), sealed(text, page == 0 ? 0 : crc32c(bytes_of(first))));
  convert(source, output, options, nullptr, kAfterEachUnit);
  std::ignore = open_checkpoint(output);
}

// 'F' is the fingerprint. Any other is a page of results, for some output.
const Target kJournal("journal", [](const std::string& bytes) {
  const std::string text = bytes.substr(bytes.empty() ? 0 : 1);
  static const std::vector<OutputKind> kinds = output_kinds();
  if (bytes[0] == 'F') return resume_with(kinds[0], 0, text);
  const std::string again = encode_results(decode_results(text));
  ensure(encode_results(decode_results(again)) == again);
  resume_with(kinds[static_cast<unsigned char>(bytes[0] - '0') % kinds.size()], 1, text);
});

using namespace remote;

// With its status line and headers, as it comes over the wire.
HttpResponse response_from(const std::string& text) {
  HttpResponse response;
  for (std::size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
    if (!response.add_line(text.substr(start, end + 1 - start))) continue;
    response.body = text.substr(end + 1);
    return response;
  }
  throw Setback("the answer is cut short");
}

void walk_listing(const Listing& listing, const std::string& folder) {
  for (const Entry& entry : listing.list(folder)) {
    const std::string path = folder + "/" + entry.name;
    ensure(stays_inside(entry.name) && entry.size >= 0 && listing.stat(path));
    if (entry.is_folder) walk_listing(listing, path);
  }
}

void browse(const Bucket::Page& page) {
  Listing listing("top");
  for (const auto& [key, size, tag] : page.objects) {
    ensure(unescape(escape_path(key)) == key);
    listing.add(key, size, tag);
  }
  walk_listing(listing, "top");
  for (const Entry& file : listing.list_files("top")) ensure(stays_inside(file.name) && !file.is_folder);
}

void read_answer(char kind, const HttpResponse& response) {
  if (!response.ok()) {
    const std::string message = refusal_in(response).message();
    ensure(message.find_first_of("\n\x1b") == std::string::npos);
    const std::string target = followed("https://host/a/b?c", response.header("location"));
    if (!target.empty()) std::ignore = origin_of(target);
    return;
  }
  if (kind == 'o') browse(s3_objects(response));
  if (kind == 'u') std::ignore = query_of(s3_uploads(response).next);
  if (kind == 'p') std::ignore = query_of(s3_parts(response).next);
  if (kind == 'x') std::ignore = s3_deleted(response);
  if (kind == 'b') std::ignore = gcs_batch_statuses(response);
  if (kind == 'g') browse(gcs_objects(response));
  if (kind == 'e') browse({{s3_object("key", response)}});
  if (kind == 'd') browse({{gcs_object(response).object}});
  if (kind == 'f') browse(gcs_folders(response));
  if (kind == 'l') std::ignore = gcs_layout(response);
  if (kind == 'c') ensure(stays_inside(hub_commit(response)));
  if (kind != 'h') return;
  Bucket::Page files;
  for (const auto& [path, size, blob] : hub_files(response).files) {
    ensure(blob.empty() || stays_inside(blob));
    files.objects.push_back({path, size});
  }
  browse(files);
}

void use_credential(const Credential& credential) {
  Credentials credentials("", [&] { return credential; });
  if (credentials.get().secret.empty()) throw invalid("it has no secret");
}

void read_url(const std::string& text) {
  const std::optional<StoreUrl> url = parse_store_url(text);
  if (!url) {
    std::ignore = may_be_container_agent(origin_of(text));
    return;
  }
  ensure(stays_inside(url->name) && (url->path + "/").starts_with(url->root + "/"));
}

const Target kServices("services", [](const std::string& bytes) {
  const std::string text = bytes.substr(bytes.empty() ? 0 : 1);
  switch (bytes[0]) {
    case 'U':
      return read_url(text);
    case 'P':
      return use_credential(aws_keys_in_section(aws_profile_in(text, text, "default").in_config));
    case 'J':
      return use_credential(aws_keys_in_json(text));
    case 'S':
      return use_credential(aws_keys_from_sts(text));
    case 'A':
      return use_credential({value_of(google_account_in(text), "refresh_token")});
    case 'T':
      return use_credential(google_token_in(text, Clock::now()));
    default:
      return read_answer(bytes[0], response_from(text));
  }
});

}  // namespace
}  // namespace tensorferry::fuzz
