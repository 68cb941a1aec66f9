#include "format/zarr/metadata.h"

#include <fmt/format.h>
#include <simdjson.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "kernel/arithmetic.h"

namespace tensorferry::zarr {
namespace {

using simdjson::dom::array;
using simdjson::dom::element;

Error unsupported(std::string_view what, element value) {
  return invalid("zarr {} {} is not supported", what, printable(simdjson::minify(value).substr(0, 300)));
}

template <class T>
T field_or(simdjson::simdjson_result<element> field, T fallback) {
  return field.error() != simdjson::SUCCESS || field.is_null() ? fallback : T(field.value());
}

Shape shape_of(array sizes) {
  Shape shape;
  for (const std::int64_t size : sizes) shape.push_back(size);
  return shape;
}

// Orbax's fill is always zero. Others are understood for the common types, and refused for the rest.
std::array<std::byte, 16> fill_of(element value, DType dtype) {
  std::array<std::byte, 16> fill{};
  const std::string text = simdjson::minify(value);
  for (const char* zero : {"null", "0", "0.0", "false", "[0.0,0.0]", "[0,0]"}) {
    if (text == zero) return fill;
  }
  if (dtype == DType::kFloat8E8m0fnu && value.is_number() && double(value) == 0x1p-127) return fill;
  const bool is_word = text == R"("NaN")" || text == R"("Infinity")" || text == R"("-Infinity")";
  if (is_wide_float(dtype) && (value.is_number() || is_word)) {
    const double number = is_word ? std::strtod(&text[1], nullptr) : double(value);
    std::memcpy(fill.data(), &number, sizeof number);
    const auto wide = fill;
    if (dtype != DType::kFloat64)
      apply_steps(wide.data(), DType::kFloat64, {{Step::Operation::kNone, dtype, 0}}, fill.data(), 1);
  } else if (dtype == DType::kBool ? value.is_bool() : dtype <= DType::kUint64 && value.is_int64()) {
    const std::int64_t number = value.is_bool() ? 1 : std::int64_t(value);
    const bool is_signed = dtype > DType::kBool && dtype < DType::kUint2;
    const std::int64_t beyond = number >> std::min(info(dtype).bits - (is_signed ? 1 : 0), 63);
    if (beyond != 0 && (!is_signed || beyond != -1)) throw unsupported("fill value", value);
    std::memcpy(fill.data(), &number, sizeof number);
  } else {
    throw unsupported("fill value", value);
  }
  return fill;
}

// Returns the name of a codec or another extension, which may be given as its name alone.
std::string_view name_in(element extension) {
  return extension.is_string() ? extension : element(extension["name"]);
}

char separator_of(simdjson::simdjson_result<element> field, std::string_view fallback) {
  const auto separator = field_or(field, fallback);
  if (separator != "." && separator != "/") throw unsupported("separator", field.value());
  return separator.front();
}

void read_version_2(element root, Metadata& metadata) {
  const std::string_view name = root["dtype"];
  std::optional<DType> dtype = find_dtype(name, &DTypeInfo::zarr2);
  if (!dtype) dtype = find_dtype(name);
  if (!dtype) throw unsupported("dtype", root["dtype"]);
  metadata.dtype = *dtype;
  metadata.chunks.cell = shape_of(root["chunks"]);
  metadata.key_has_c = false;
  metadata.separator = separator_of(root["dimension_separator"], ".");
  if (std::string_view(root["order"]) != "C") throw unsupported("order", root["order"]);
  if (element filters = root["filters"]; !filters.is_null() && array(filters).size() > 0)
    throw unsupported("filter", filters);
  const element compressor = root["compressor"];
  if (compressor.is_null()) return;
  metadata.zstd = std::string_view(compressor["id"]) == "zstd";
  metadata.blosc = std::string_view(compressor["id"]) == "blosc";
  if (!metadata.is_compressed()) throw unsupported("compressor", compressor);
  metadata.shuffle = static_cast<int>(field_or<std::int64_t>(compressor["shuffle"], -1));
}

bool is_little_endian_bytes(element codec) {
  return name_in(codec) == "bytes" &&
         field_or<std::string_view>(codec["configuration"]["endian"], "little") == "little";
}

// Accepts `bytes`, then perhaps `zstd` or `blosc`, then perhaps `crc32c`.
void read_codecs(array codecs, Metadata& metadata) {
  if (codecs.size() == 0) throw damaged("its zarr metadata has an empty list of codecs");
  bool first = true;
  for (const element codec : codecs) {
    const std::string_view name = name_in(codec);
    if (std::exchange(first, false)) {
      if (!is_little_endian_bytes(codec)) throw unsupported("codec", codec);
    } else if ((name == "zstd" || name == "blosc") && !metadata.is_compressed() && !metadata.crc) {
      (name == "zstd" ? metadata.zstd : metadata.blosc) = true;
    } else if (name == "crc32c" && !metadata.crc) {
      metadata.crc = true;
    } else {
      throw unsupported("codec", codec);
    }
  }
}

// Any other field may change the meaning of the data, unless it says that it does not.
void require_known_fields(element root) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value",
       "codecs", "attributes", "storage_transformers", "dimension_names"});
  for (const auto [name, value] : root.get_object()) {
    if (std::ranges::count(kKnown, name) == 0 && field_or(value["must_understand"], true))
      throw invalid("the zarr field {} is not supported", printable(name.substr(0, 300)));
  }
}

void read_version_3(element root, Metadata& metadata) {
  require_known_fields(root);
  const std::optional<DType> dtype = find_dtype(root["data_type"]);
  if (!dtype) throw unsupported("dtype", root["data_type"]);
  metadata.dtype = *dtype;
  if (std::string_view(root["chunk_grid"]["name"]) != "regular")
    throw unsupported("grid", root["chunk_grid"]);
  metadata.chunks.cell = shape_of(root["chunk_grid"]["configuration"]["chunk_shape"]);
  if (auto transformers = root["storage_transformers"];
      transformers.is_array() && array(transformers).size() > 0) {
    throw unsupported("storage transformer", transformers.value());
  }
  const element keys = root["chunk_key_encoding"];
  metadata.key_has_c = name_in(keys) == "default";
  if (!metadata.key_has_c && name_in(keys) != "v2") throw unsupported("key encoding", keys);
  metadata.separator = separator_of(keys["configuration"]["separator"], metadata.key_has_c ? "/" : ".");

  const array codecs = root["codecs"];
  metadata.sharded = codecs.size() == 1 && name_in(codecs.at(0)) == "sharding_indexed";
  if (!metadata.sharded) return read_codecs(codecs, metadata);
  const element sharding = codecs.at(0)["configuration"];
  metadata.shard = std::exchange(metadata.chunks.cell, shape_of(sharding["chunk_shape"]));
  const auto location = field_or<std::string_view>(sharding["index_location"], "end");
  metadata.index_first = location == "start";
  if (!metadata.index_first && location != "end")
    throw unsupported("index location", sharding["index_location"]);
  read_codecs(sharding["codecs"], metadata);
  Metadata index;
  read_codecs(sharding["index_codecs"], index);
  if (index.is_compressed()) throw unsupported("index codec", sharding["index_codecs"]);
  metadata.index_crc = index.crc;
}

void validate(const Metadata& metadata) {
  const auto& [shape, cell] = metadata.chunks;
  const Shape& outer = metadata.sharded ? metadata.shard : cell;
  for (const Shape& sizes : {shape, cell, outer}) checked_bytes(metadata.dtype, sizes);
  const auto divides = [](std::int64_t part, std::int64_t all) {
    return part > 0 && all > 0 && all % part == 0;
  };
  if (cell.size() != shape.size() || !std::ranges::equal(cell, outer, divides))
    throw damaged("its chunks of {} do not fit its shape {}", format_shape(cell), format_shape(shape));
  if (metadata.chunks.size() > kMaxChunks)
    throw invalid("it has {}, and the limit is {}", counted(metadata.chunks.size(), "chunk"), kMaxChunks);
}

}  // namespace

std::string chunk_key(const Metadata& metadata, const Shape& position) {
  std::string key = metadata.key_has_c ? "c" : "";
  for (const std::int64_t index : position) {
    if (!key.empty()) key += metadata.separator;
    key += std::to_string(index);
  }
  return key.empty() ? "0" : key;
}

Metadata decode_metadata(const std::string& json) try {
  thread_local simdjson::dom::parser parser;
  const element root = parser.parse(json);
  const std::int64_t version = root["zarr_format"];
  if (version != 2 && version != 3) throw unsupported("version", root["zarr_format"]);
  Metadata metadata{static_cast<int>(version)};
  metadata.chunks.shape = shape_of(root["shape"]);
  (version == 2 ? read_version_2 : read_version_3)(root, metadata);
  metadata.fill = fill_of(root["fill_value"], metadata.dtype);
  validate(metadata);
  return metadata;
} catch (const simdjson::simdjson_error& error) {
  throw damaged("its zarr metadata is malformed: {}", error.what());
}

std::string encode_metadata(const Metadata& metadata) {
  const DTypeInfo& type = info(metadata.dtype);
  const std::string shape = format_shape(metadata.chunks.shape);
  const std::string cell = format_shape(metadata.chunks.cell);
  if (metadata.version == 2) {
    const char* compressor = metadata.zstd ? R"({"id":"zstd","level":1})" : "null";
    if (metadata.blosc) compressor = R"({"blocksize":0,"clevel":1,"cname":"zstd","id":"blosc","shuffle":1})";
    return fmt::format(
        R"({{"chunks":{},"compressor":{},"dimension_separator":".","dtype":"{}","fill_value":null,)"
        R"("filters":null,"order":"C","shape":{},"zarr_format":2}})",
        cell, compressor, type.zarr2.empty() ? type.name : type.zarr2, shape);
  }
  std::string codecs =
      type.size > 1 ? R"({"configuration":{"endian":"little"},"name":"bytes"})" : R"({"name":"bytes"})";
  if (metadata.zstd) codecs += R"(,{"configuration":{"checksum":true,"level":1},"name":"zstd"})";
  if (metadata.blosc) {
    codecs += fmt::format(R"(,{{"configuration":{{"blocksize":0,"clevel":1,"cname":"zstd",)"
                          R"("shuffle":"shuffle","typesize":{}}},"name":"blosc"}})",
                          type.size);
  }
  if (metadata.crc) codecs += R"(,{"name":"crc32c"})";
  std::string fill = metadata.dtype <= DType::kUint64 ? "0" : "0.0";
  if (metadata.dtype == DType::kBool) fill = "false";
  if (metadata.dtype >= DType::kComplex64) fill = "[0.0,0.0]";
  if (metadata.dtype == DType::kFloat8E8m0fnu) fill = fmt::format("{}", 0x1p-127);
  return fmt::format(
      R"({{"chunk_grid":{{"configuration":{{"chunk_shape":{}}},"name":"regular"}},)"
      R"("chunk_key_encoding":{{"name":"default"}},"codecs":[{}],"data_type":"{}","fill_value":{},)"
      R"("node_type":"array","shape":{},"zarr_format":3}})",
      cell, codecs, type.name, fill, shape);
}

}  // namespace tensorferry::zarr
