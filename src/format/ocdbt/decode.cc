#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/error.h"
#include "format/ocdbt/codec.h"

namespace tensorferry::ocdbt {
namespace {

using Column = std::vector<std::int64_t>;

constexpr std::int64_t kMaxOffset = std::numeric_limits<std::int64_t>::max() / 2;

// An entry of a table counts as this many bytes besides its text, so that a great many empty ones add up too.
constexpr std::int64_t kEntryBytes = 32;

std::int64_t sum(const Column& column) { return std::reduce(column.begin(), column.end()); }

// The checked and decompressed body of a manifest or node.
class Body {
 public:
  Body(const OpenFile& file, const Reference& where, std::string_view magic) {
    if (where.length < kHeaderBytes + 4)
      throw damaged("{} bytes are too few for OCDBT's header", where.length);
    std::array<char, kHeaderBytes> header{};
    file->read(where.offset, std::as_writable_bytes(std::span(header)));
    if (!std::string_view(header.data(), header.size()).starts_with(magic))
      throw damaged("it lacks OCDBT's magic number at byte {}", where.offset);
    std::int64_t length = 0;
    std::memcpy(&length, &header[4], sizeof length);
    if (length != where.length)
      throw damaged("it has {} bytes, and its header says {}", where.length, length);
    skip(*crc_stream(file, where.offset, length), length);
    const int version = static_cast<unsigned char>(header[12]);
    const int compression = static_cast<unsigned char>(header[13]);
    if (version != 0 || compression > 1)
      throw invalid("OCDBT version {} with compression {} is not supported", version, compression);
    stream_ = file_stream(file, where.offset + kHeaderBytes, length - kHeaderBytes - 4, std::nullopt);
    if (compression == 1) stream_ = zstd_stream(std::move(stream_));
  }

  std::uint8_t byte() {
    if (unread_.empty()) refill();
    const char first = unread_.front();
    unread_.remove_prefix(1);
    return static_cast<std::uint8_t>(first);
  }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const std::uint64_t part = byte();
      value |= (part & 0x7f) << shift;
      if (part < 0x80) return value;
    }
    throw damaged("an OCDBT number does not end");
  }

  std::int64_t number(std::int64_t limit, std::string_view what) {
    const std::uint64_t value = varint();
    if (limit < 0 || value > static_cast<std::uint64_t>(limit))
      throw damaged("an OCDBT {} is {}, and the limit is {}", what, value, limit);
    return static_cast<std::int64_t>(value);
  }

  Column column(std::int64_t count, std::int64_t limit, std::string_view what) {
    Column values;
    while (std::ssize(values) < count) values.push_back(number(limit, what));
    return values;
  }

  void append(std::int64_t count, std::string& out) {
    for (const std::size_t end = out.size() + count; out.size() < end;) out += some(end - out.size());
  }

 private:
  void refill() {
    unread_ = {buffer_.data(),
               static_cast<std::size_t>(stream_->read_some(std::as_writable_bytes(std::span(buffer_))))};
    if (unread_.empty()) throw damaged("an OCDBT node ends too soon");
  }

  std::string_view some(std::size_t most) {
    if (unread_.empty()) refill();
    const std::string_view taken = unread_.substr(0, most);
    unread_.remove_prefix(taken.size());
    return taken;
  }

  std::unique_ptr<Stream> stream_;
  std::array<char, 16 * kKiB> buffer_;
  std::string_view unread_;
};

// Strings that each share a prefix with the one before. One more column may stand before their text.
class PrefixedStrings {
 public:
  PrefixedStrings(Body& body, std::int64_t count, bool with_column, Quota& bytes)
      : shared_(body.column(count - 1, kMaxKeyBytes, "prefix length")),
        own_(body.column(count, kMaxKeyBytes, "name length")),
        column_(body.column(with_column ? count : 0, kMaxKeyBytes, "prefix length")) {
    const std::int64_t spelled = sum(shared_) + sum(own_);
    name_quota().add(spelled);
    bytes.add(count * kEntryBytes + spelled);
    body.append(sum(own_), suffixes_);
  }

  // Returns the next string, which is valid until the next call.
  std::string_view next() {
    const std::int64_t shared = index_ > 0 ? shared_[index_ - 1] : 0;
    if (shared > std::ssize(current_) || shared + own_[index_] > kMaxKeyBytes)
      throw damaged("an OCDBT name is malformed");
    current_.resize(shared);
    current_.append(suffixes_, used_, own_[index_]);
    used_ += own_[index_++];
    return current_;
  }

  // Returns the extra column's value for the last string, which is a length within it.
  [[nodiscard]] std::size_t marked_length() const {
    if (column_[index_ - 1] > std::ssize(current_)) throw damaged("an OCDBT prefix is longer than its name");
    return column_[index_ - 1];
  }

 private:
  Column shared_;
  Column own_;
  Column column_;
  std::string suffixes_;
  std::string current_;
  std::size_t index_ = 0;
  std::size_t used_ = 0;
};

std::vector<DataFile> read_files(Body& body, Quota& bytes) {
  const std::int64_t count = body.number(kMaxEntries, "file count");
  PrefixedStrings paths(body, count, true, bytes);
  std::vector<DataFile> files;
  while (std::ssize(files) < count) {
    const std::string_view path = paths.next();
    files.push_back({std::string(path), paths.marked_length()});
  }
  return files;
}

void visit_children(Body& body, std::int64_t count, std::int64_t file_count, Quota& bytes,
                    const std::function<void(const Item&)>& visit) {
  PrefixedStrings keys(body, count, true, bytes);
  const Column files = body.column(count, file_count - 1, "file number");
  const Column offsets = body.column(count, kMaxOffset, "offset");
  const Column lengths = body.column(count, kMaxOffset, "length");
  for (std::int64_t i = 0; i < count; ++i) {
    const std::string_view key = keys.next();
    visit({key,
           Reference{static_cast<std::size_t>(files[i]), offsets[i], lengths[i]},
           {},
           keys.marked_length()});
  }
}

void visit_values(Body& body, std::int64_t count, std::int64_t file_count, Quota& bytes,
                  const std::function<void(const Item&)>& visit) {
  PrefixedStrings keys(body, count, false, bytes);
  const Column lengths = body.column(count, kMaxOffset, "length");
  const Column is_indirect = body.column(count, 1, "value kind");
  const std::int64_t indirect = std::ranges::count(is_indirect, 1);
  const Column files = body.column(indirect, file_count - 1, "file number");
  const Column offsets = body.column(indirect, kMaxOffset, "offset");
  for (std::int64_t i = 0; i < count; ++i) {
    if (is_indirect[i] != 0) continue;
    if (lengths[i] > kMaxInlineBytes)
      throw damaged("an inline OCDBT value has {} bytes, and the limit is {}", lengths[i], kMaxInlineBytes);
    bytes.add(lengths[i]);
  }
  std::string value;
  for (std::int64_t i = 0, j = 0; i < count; ++i) {
    if (is_indirect[i] != 0) {
      visit({keys.next(), Reference{static_cast<std::size_t>(files[j]), offsets[j], lengths[i]}});
      ++j;
      continue;
    }
    value.clear();
    body.append(lengths[i], value);
    visit({keys.next(), std::nullopt, value});
  }
}

}  // namespace

Manifest decode_manifest(const OpenFile& file) {
  Body body(file, {0, 0, file->entry().size}, kManifestMagic);
  std::string ignored;
  body.append(16, ignored);  // uuid
  if (body.varint() != 0)
    throw invalid("numbered OCDBT manifests, which Orbax does not write, are not supported");
  body.varint();                                    // inline limit
  body.varint();                                    // node limit
  body.byte();                                      // arity of the version tree
  if (body.varint() != 0) body.append(4, ignored);  // compression, and its level

  Totals totals;
  Manifest manifest{read_files(body, totals.bytes)};
  const std::int64_t versions = body.number(kMaxEntries, "version count");
  if (versions == 0) throw damaged("the OCDBT manifest has no version");
  const auto last_of_column = [&](auto read) {
    for (std::int64_t i = 1; i < versions; ++i) (body.*read)();
    return (body.*read)();
  };
  last_of_column(&Body::varint);  // generation
  manifest.height = last_of_column(&Body::byte);
  const std::uint64_t index = last_of_column(&Body::varint);
  const std::uint64_t offset = last_of_column(&Body::varint);
  const std::uint64_t length = last_of_column(&Body::varint);
  totals.keys.add(last_of_column(&Body::varint));
  if ((offset & length) == std::numeric_limits<std::uint64_t>::max()) return manifest;
  if (index >= manifest.files.size() || std::max(offset, length) > kMaxOffset)
    throw damaged("the OCDBT manifest's root is malformed");
  manifest.root = {index, static_cast<std::int64_t>(offset), static_cast<std::int64_t>(length)};
  return manifest;
}

void decode_node(const OpenFile& file, const Reference& where, int height, Totals& totals,
                 std::vector<DataFile>& files, const std::function<void(const Item&)>& visit) {
  const auto body = std::make_unique<Body>(file, where, kNodeMagic);
  if (const int found = body->byte(); found != height)
    throw damaged("an OCDBT node has the height {} where {} is due", found, height);
  files = read_files(*body, totals.bytes);
  const std::int64_t count = body->number(kMaxEntries, "entry count");
  if (count == 0) throw damaged("an OCDBT node is empty");
  if (height == 0) totals.keys.add(count);
  (height > 0 ? visit_children : visit_values)(*body, count, std::ssize(files), totals.bytes, visit);
}

}  // namespace tensorferry::ocdbt
