#include <zstd.h>

#include "core/error.h"
#include "format/ocdbt/codec.h"
#include "kernel/checksum.h"

namespace tensorferry::ocdbt {
namespace {

void put_varint(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

template <class T>
void put_fixed(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Appends a table of strings. No prefixes are shared, as zstd finds them anyway. With `marked`, a column of
// empty marked prefixes follows the lengths.
template <class Range, class Text>
void put_strings(std::string& out, const Range& range, Text text, bool marked) {
  put_varint(out, range.size());
  if (range.empty()) return;
  out.append(range.size() - 1, '\0');
  for (const auto& element : range) put_varint(out, std::invoke(text, element).size());
  if (marked) out.append(range.size(), '\0');
  for (const auto& element : range) out += std::invoke(text, element);
}

std::string seal(std::string_view magic, const std::string& body) {
  std::string packed(ZSTD_compressBound(body.size()), '\0');
  const std::size_t size = ZSTD_compress(packed.data(), packed.size(), body.data(), body.size(), 1);
  if (ZSTD_isError(size) != 0) throw invalid("zstd failed: {}", ZSTD_getErrorName(size));
  std::string out(magic);
  put_fixed<std::uint64_t>(out, kHeaderBytes + size + 4);
  put_varint(out, 0);  // version
  put_varint(out, 1);  // zstd
  out.append(packed, 0, size);
  put_fixed(out, crc32c(bytes_of(out)));
  return out;
}

}  // namespace

std::string encode_node(int height, std::span<const std::string> files, std::span<const Item> items,
                        std::span<const Statistics> children) {
  std::string body(1, static_cast<char>(height));
  put_strings(body, files, std::identity(), true);
  put_strings(body, items, &Item::key, height > 0);
  const auto put_references = [&](auto field) {
    for (const Item& item : items) {
      if (item.reference) put_varint(body, *item.reference.*field);
    }
  };
  if (height == 0) {
    for (const Item& item : items)
      put_varint(body, item.reference ? item.reference->length : item.value.size());
    for (const Item& item : items) put_varint(body, item.reference ? 1 : 0);
  }
  put_references(&Reference::file);
  put_references(&Reference::offset);
  if (height > 0) put_references(&Reference::length);
  for (const auto field : {&Statistics::keys, &Statistics::tree_bytes, &Statistics::value_bytes}) {
    for (const Statistics& child : children) put_varint(body, child.*field);
  }
  for (const Item& item : items) body += item.value;
  return seal(kNodeMagic, body);
}

std::string encode_manifest(const std::string& file, const std::optional<Reference>& root, int height,
                            const Statistics& statistics) {
  // The uuid and the time are fixed, so that the same input gives the same files.
  std::string body = "tensorferry-0001";
  put_varint(body, 0);            // one manifest file
  put_varint(body, 4 * kKiB);     // inline limit, above any zarr metadata that we write
  put_varint(body, 100'000'000);  // node limit, as Orbax sets it
  body += '\4';                   // arity of the version tree
  put_varint(body, 1);            // zstd
  put_fixed<std::int32_t>(body, 0);
  put_strings(body, std::vector{root ? file : ""}, std::identity(), true);
  put_varint(body, 1);  // versions
  put_varint(body, 1);  // generation
  body += static_cast<char>(height);
  const Reference where = root.value_or(Reference{0, -1, -1});
  for (const std::int64_t value : {std::int64_t{0}, where.offset, where.length, statistics.keys,
                                   statistics.tree_bytes, statistics.value_bytes}) {
    put_varint(body, value);
  }
  put_fixed<std::uint64_t>(body, 1);  // commit time
  put_varint(body, 0);                // older versions
  return seal(kManifestMagic, body);
}

}  // namespace tensorferry::ocdbt
