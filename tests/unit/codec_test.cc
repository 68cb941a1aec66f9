// The decoders, on seeded damage and on forms that small checkpoints never have.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <array>

#include "format/ocdbt/constants.h"
#include "format/ocdbt/database.h"
#include "format/orbax/aggregate.h"
#include "format/orbax/tree_metadata.h"
#include "format/safetensors/header.h"
#include "format/zarr/array.h"
#include "kernel/checksum.h"
#include "memory_store.h"
#include "samples.h"
#include "trees.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

using namespace std::string_literals;

template <class T>
std::string little_endian(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string with_crc(const std::string& bytes) { return bytes + little_endian(crc32c(bytes_of(bytes))); }

Location file_with(std::string_view content, const std::string& path = "/file") {
  Location file{std::make_shared<MemoryStore>(), path};
  put(file, content);
  return file;
}

std::string mutated(std::string text, Random& random) {
  for (std::int64_t left = random.between(1, 3); left > 0 && !text.empty(); --left) {
    const std::int64_t at = random.between(0, std::ssize(text) - 1);
    const std::int64_t choice = random.between(0, 3);
    if (choice == 0) text[at] = static_cast<char>(text[at] ^ 1 << random.between(0, 7));
    if (choice == 1) text.erase(at, random.between(1, 8));
    if (choice == 2) text.insert(at, text.substr(random.between(0, at), random.between(1, 40)));
    if (choice == 3) {
      text.replace(at, random.between(0, 1),
                   random.pick<std::string>({"0", "-", "99999999999", "9223372036854775807", "1e400", "null",
                                             "[]", "{", "\"", "\\", "\xff\xff\xff\x7f", "\xdb\xff",
                                             "\xdd\xff", std::string(9, '\xff'), "\0"s}));
    }
  }
  return text;
}

std::int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKiB;
}

// Any exception but Error escapes, and fails the test.
void expect_only_errors(const std::string& good, const std::function<void(const std::string&)>& decode) {
  const auto is_refused = [&](std::string text) {
    text.reserve(text.size() + kReadSlack);
    return error_of([&] { decode(text); }) != "(no error)";
  };
  const std::int64_t peak = peak_resident_bytes();
  ASSERT_FALSE(is_refused(good));
  int refused = 0;
  for (std::size_t size = 0; size < good.size(); ++size) refused += is_refused(good.substr(0, size)) ? 1 : 0;
  Random random(good.size());
  for (int turn = 0; turn < 2000; ++turn) refused += is_refused(mutated(good, random)) ? 1 : 0;
  EXPECT_GT(refused, 400);
  // AddressSanitizer holds on to 256 MiB of what was freed.
  EXPECT_LT(peak_resident_bytes() - peak, 512 * kMiB);
}

TEST(Damage, SafetensorsHeads) {
  const std::vector<safetensors::TensorEntry> entries{{"a\n", DType::kFloat32, {2, 3}, 0, 24},
                                                      {"empty", DType::kBool, {0, 5}, 24, 0},
                                                      {"b", DType::kBfloat16, {}, 24, 2}};
  std::string json = safetensors::encode_head(entries).substr(8);
  json.erase(json.rfind('}') + 1);
  const auto decode = [](const std::string& file) {
    std::string head = file.substr(0, safetensors::head_size(file.substr(0, 32), std::ssize(file)));
    head.reserve(head.size() + kReadSlack);
    for (const safetensors::TensorEntry& entry : safetensors::decode_head(head, std::ssize(file))) {
      EXPECT_EQ(entry.length, checked_bytes(entry.dtype, entry.shape));
      EXPECT_LE(head.size() + entry.offset + entry.length, file.size());
    }
  };
  const auto file_of = [](const std::string& text) {
    return little_endian(text.size()) + text + std::string(26, 'x');
  };
  expect_only_errors(file_of(json), decode);
  expect_only_errors(json, [&](const std::string& text) { decode(file_of(text)); });
}

// uint8[5, 6] in shards of [4, 4], which each hold four chunks of [2, 2].
std::string sharded_metadata(const std::string& index_location) {
  return R"({"zarr_format":3,"node_type":"array","data_type":"uint8","shape":[5,6],"fill_value":7,)"
         R"("chunk_grid":{"name":"regular","configuration":{"chunk_shape":[4,4]}},)"
         R"("chunk_key_encoding":{"name":"default"},"codecs":[{"name":"sharding_indexed","configuration":)"
         R"({"chunk_shape":[2,2],"codecs":[{"name":"bytes"},{"name":"crc32c"}],)"
         R"("index_codecs":[{"name":"bytes"},{"name":"crc32c"}],"index_location":")" +
         index_location + R"("}}]})";
}

TEST(Damage, ZarrMetadata) {
  const Grid grid{{100, 30}, {64, 8}};
  for (const std::string& good :
       {zarr::encode_metadata({.version = 2, .chunks = grid, .zstd = true}),
        zarr::encode_metadata({.chunks = grid, .zstd = true, .crc = true}), sharded_metadata("end")}) {
    expect_only_errors(good, [](const std::string& text) {
      const Grid chunks = zarr::decode_metadata(text).chunks;
      ASSERT_EQ(chunks.cell.size(), chunks.shape.size());
      EXPECT_LE(chunks.size(), volume(chunks.shape));
    });
  }
}

TEST(Damage, OrbaxTreeMetadata) {
  Tree tree = tree_of({{"params/a", {2}}, {"params/b", {}}});
  tree.push_back({{{"list"}, {"0", true}}, {}, Leaf::Kind::kNone});
  tree.push_back({{{"a/b"}}, {}, Leaf::Kind::kString, "text"});
  tree.push_back({{{"key"}}, zeros(DType::kUint32, {2}), Leaf::Kind::kRandomKey, "threefry2x32"});
  const std::map<std::string, std::string> files = orbax::encode_tree(tree, true, true);
  expect_only_errors(files.at(orbax::kTreeFile), [](const std::string& text) {
    EXPECT_LE(orbax::decode_tree(text).leaves.size(), text.size());
  });
  expect_only_errors(files.at(orbax::kStringsFile), orbax::decode_strings);
  expect_only_errors(files.at(orbax::kArrayMetadataFile), orbax::decode_key_types);
}

// Uncompressed, and with a length and a checksum that are right, so that damage reaches the decoder.
std::string sealed(std::string_view magic, const std::string& body) {
  return with_crc(std::string(magic) + little_endian(body.size() + ocdbt::kHeaderBytes + 4) + "\0\0"s + body);
}

std::string body_of(const std::string& encoded) {
  const std::unique_ptr<Stream> stream = zstd_stream(file_stream(
      file_with(encoded).open(), ocdbt::kHeaderBytes, std::ssize(encoded) - ocdbt::kHeaderBytes - 4, {}));
  std::vector<std::byte> body(64 * kKiB);
  body.resize(stream->read_some(body));
  return text_of(body);
}

TEST(Damage, OcdbtManifests) {
  const std::string good = ocdbt::encode_manifest("d/index", ocdbt::Reference{0, 300, 70}, 1, {});
  const auto decode = [](const std::string& bytes) {
    const ocdbt::Manifest manifest = ocdbt::decode_manifest(file_with(bytes).open());
    EXPECT_TRUE(!manifest.root || manifest.root->file < manifest.files.size());
  };
  expect_only_errors(good, decode);
  expect_only_errors(body_of(good),
                     [&](const std::string& body) { decode(sealed(ocdbt::kManifestMagic, body)); });
}

TEST(Damage, OcdbtNodes) {
  const std::vector<std::string> paths{"d/0", "d/1"};
  std::vector<ocdbt::Item> items{{"a/0", ocdbt::Reference{0, 0, 500}}, {"a/1", ocdbt::Reference{1, 500, 9}}};
  const std::string interior = ocdbt::encode_node(1, paths, items, std::vector<ocdbt::Statistics>(2));
  items.push_back({"a/zarr.json", std::nullopt, "inline"});
  const std::array nodes{ocdbt::encode_node(0, paths, items, {}), interior};
  for (const int height : {0, 1}) {
    expect_only_errors(body_of(nodes.at(height)), [&](const std::string& body) {
      const std::string node = sealed(ocdbt::kNodeMagic, body);
      std::vector<ocdbt::DataFile> files;
      ocdbt::Totals totals;
      ocdbt::decode_node(file_with(node).open(), {0, 0, std::ssize(node)}, height, totals, files,
                         [&](const ocdbt::Item& item) {
                           EXPECT_TRUE(item.reference ? item.reference->file < files.size() : height == 0);
                           EXPECT_LE(item.common_prefix, item.key.size());
                         });
    });
  }
}

Tree tree_in(const std::string& msgpack) {
  const Location file = file_with(msgpack);
  return orbax::decode_aggregate({std::make_shared<FileRef>(file, file.stat()), 0, std::ssize(msgpack)});
}

// int8[2] as Flax stores it.
const std::string kPackedArray = "\xc7\x0c\x01\x93\x91\x02\xa4int8\xc4\x02xy";

TEST(Damage, Msgpack) {
  const std::string pieces =
      "\x83\xb9__msgpack_chunked_array__\xc3\xa5shape\x82\xa1x\x02\xa1y\x02\xa6"
      "chunks\x82\xa1x" +
      kPackedArray + "\xa1y" + kPackedArray;
  const std::string good = "\x84\xa1w" + kPackedArray + "\xa1x" + pieces +
                           "\xa1y\x94\xc0\xd1\xff\x01\x80\xca"
                           "1234" +
                           "\xa1z\xa4text";
  EXPECT_EQ(outline(tree_in(good)), (Outline{"w [2]", "x [2, 2]", "y/0", "y/1 []", "y/2", "y/3 []", "z"}));
  expect_only_errors(good, [](const std::string& bytes) {
    for (const Leaf& leaf : tree_in(bytes))
      EXPECT_TRUE(!leaf.tensor || read_tensor(leaf.tensor).size() <= bytes.size() + 16);
  });
}

TEST(Msgpack, AFileThatOnlyStartsLikeItIsRefused) {
  // TensorFlow gives this file the name that Orbax gives its tree. Its first letter is a msgpack number.
  EXPECT_THROW(tree_in("model_checkpoint_path: \"model.ckpt\"\n"), Error);
  EXPECT_THROW(tree_in("\x81\xc0\x01"), Error) << "a key of None";
}

TEST(Msgpack, ANumberPastInt64KeepsItsValue) {
  EXPECT_EQ(tree_in("\xcf\x7f" + std::string(7, '\xff')).at(0).tensor.dtype(), DType::kInt64);
  EXPECT_EQ(tree_in("\xcf" + std::string(8, '\xff')).at(0).tensor.dtype(), DType::kUint64);
}

// In each of these, a long name that is stored once would be copied for every entry below it.
TEST(Damage, NamesThatMultiplyAreRefused) {
  const std::string name(60'000, 'x');
  const auto expect_refused = [](const auto& decode) {
    const std::string error = error_of(decode);
    EXPECT_NE(error.find("256 MiB of names"), std::string::npos) << error.substr(0, 200);
  };
  expect_refused([&] { tree_in("\x81\xda\xea\x60" + name + "\xdc\x17\x70" + std::string(6000, '\xc0')); });

  std::string strings = fmt::format(R"({{"{}":{{"":"")", name);
  for (int i = 0; i < 6000; ++i) strings += fmt::format(R"(,"{}":"")", i);
  strings.append("}}").reserve(strings.size() + 2 * kReadSlack);
  expect_refused([&] { std::ignore = orbax::decode_strings(strings); });

  // 6000 children, whose keys all share the 60,000 bytes of the first.
  const auto column = [](int count, const std::string& varint) {
    std::string bytes;
    while (count-- > 0) bytes += varint;
    return bytes;
  };
  const std::string length = "\xe0\xd4\x03";
  const std::string node =
      sealed(ocdbt::kNodeMagic, "\1\1\1\0d\xf0\x2e"s + column(6000, length) + std::string(5999, '\0') +
                                    column(6000, length) + name + std::string(3 * 6000, '\0'));
  const Location folder = file_with(node, "/item/d").parent();
  put(folder / ocdbt::kManifestFile,
      ocdbt::encode_manifest("d", ocdbt::Reference{0, 0, std::ssize(node)}, 1, {}));
  expect_refused([&] { std::ignore = ocdbt::open_database(folder, 0); });
}

TEST(Ocdbt, AnIndexOfManyLeavesFindsEveryKey) {
  constexpr int kKeys = 7000;
  const Location folder{std::make_shared<MemoryStore>(), "/item"};
  const auto key = [](int i) { return fmt::format("key/{:05}", i); };
  const auto value = [](int i) { return std::string(i % 4000, static_cast<char>(i)); };
  Staging staging({folder});
  ocdbt::IndexWriter index(staging, "");
  for (int i = 0; i < kKeys; i += 2) {
    index.add(key(i), value(i));
    index.add(key(i + 1), ocdbt::Reference{static_cast<std::size_t>(i / 1000), i, i + 5});
  }
  index.finish();
  staging.commit();
  EXPECT_EQ(ocdbt::decode_manifest((folder / ocdbt::kManifestFile).open()).height, 1);

  // Most inline values do not fit in this much memory.
  const auto values = ocdbt::open_database(folder, kMiB);
  EXPECT_FALSE(values->find(key(kKeys)));
  for (int i = 0; i < kKeys; i += 2) {
    const std::optional<Extent> inlined = values->find(key(i));
    const std::optional<Extent> apart = values->find(key(i + 1));
    if (!inlined || !apart) FAIL() << i;
    ASSERT_EQ(inlined->read(kMiB), value(i));
    ASSERT_EQ(apart->file->location().path, "/item/" + ocdbt::data_file(staging, i / 1000));
    ASSERT_TRUE(apart->offset == i && apart->length == i + 5);
  }
}

// The element at (row, column) is 10 * row + column. Chunks are stored backwards, and one is left out.
std::string shard_at(int shard_row, int shard_column, bool index_first) {
  std::string data;
  std::string index;
  for (int chunk = 3; chunk >= 0; --chunk) {
    const int first = 10 * (4 * shard_row + chunk / 2 * 2) + 4 * shard_column + chunk % 2 * 2;
    const std::uint64_t offset = data.size() + (index_first ? 68 : 0);
    index.insert(
        0, first == 22 ? std::string(16, '\xff') : little_endian(offset) + little_endian(std::uint64_t{8}));
    std::string cell;
    for (const int step : {0, 1, 10, 11}) cell += static_cast<char>(first + step);
    data += with_crc(cell);
  }
  return index_first ? with_crc(index) + data : data + with_crc(index);
}

TEST(Zarr, AShardHoldsSeveralChunks) {
  std::string wanted;
  for (int row = 0; row < 5; ++row) {
    for (int column = 0; column < 6; ++column)
      wanted += static_cast<char>(row / 2 == 1 && column / 2 == 1 ? 7 : 10 * row + column);
  }
  for (const bool index_first : {false, true}) {
    const Location folder{std::make_shared<MemoryStore>(), "/item"};
    const auto read = [&](bool complete) {
      const zarr::Metadata metadata = zarr::decode_metadata(sharded_metadata(index_first ? "start" : "end"));
      return text_of(read_tensor(
          stored(zarr::open_array(std::make_shared<FolderValues>(folder), "x", metadata, complete))));
    };
    for (int i = 0; i < 4; ++i)
      put(folder / fmt::format("x/c/{}/{}", i / 2, i % 2), shard_at(i / 2, i % 2, index_first));
    EXPECT_EQ(read(false), wanted);
    EXPECT_THROW(read(true), Error) << "an absent chunk is damage where all were stored";
    expect_only_errors(shard_at(0, 0, index_first), [&](const std::string& shard) {
      put(folder / "x/c/0/0", shard);
      const std::string found = read(false);
      // Four bytes of ones are their own CRC-32C, so eight are a sound chunk of this size.
      if (std::ranges::count(found, '\xff') == 4) return;
      EXPECT_EQ(found, wanted);
    });
  }
}

}  // namespace
}  // namespace tensorferry
