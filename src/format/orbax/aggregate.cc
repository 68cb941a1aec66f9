#include "format/orbax/aggregate.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <bit>

#include "core/error.h"
#include "core/text.h"
#include "format/flat_array.h"
#include "format/limits.h"
#include "format/orbax/tree_metadata.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry::orbax {
namespace {

struct Token {
  enum Type { kNil, kBool, kInt, kFloat, kString, kBinary, kList, kMap, kExtension } type;
  std::int64_t number = 0;  // the value, or the length
  double real = 0;
  bool is_unsigned = false;
};

template <class T>
Tensor scalar(DType dtype, T value) {
  return literal(dtype, {}, std::as_bytes(std::span(&value, 1)));
}

class Parser {
 public:
  explicit Parser(const Extent& file) : extent_(file), file_(file.file->open()) {}

  Tree parse() && {
    read_value(0);
    if (position_ < extent_.length)
      throw damaged("it has {} bytes, and its msgpack tree ends at {}", extent_.length, position_);
    return std::move(tree_);
  }

 private:
  std::int64_t advance(std::int64_t count) {
    extent_.file->require(position_, count);
    position_ += count;
    return position_ - count;
  }

  // Returns the next `count` bytes, which are valid until the next call. It reads ahead, as tokens are small
  // and a read may be a request to a bucket.
  std::string_view take(std::int64_t count) {
    const std::int64_t start = advance(count);
    if (position_ > window_start_ + std::ssize(window_)) {
      window_start_ = start;
      window_.resize(std::clamp(64 * kKiB, count, extent_.length - start));
      file_->read(start, std::as_writable_bytes(std::span(window_)));
    }
    return std::string_view(window_).substr(start - window_start_, count);
  }

  std::int64_t big_endian(int size) {
    std::uint64_t value = 0;
    for (const char byte : take(size)) value = value << 8 | static_cast<std::uint8_t>(byte);
    return static_cast<std::int64_t>(value);
  }

  Token next() {
    const auto tag = static_cast<int>(big_endian(1));
    if (tag < 0x80 || tag >= 0xe0) return {Token::kInt, static_cast<std::int8_t>(tag)};
    if (tag < 0xa0) return {tag < 0x90 ? Token::kMap : Token::kList, tag & 15};
    if (tag < 0xc0) return {Token::kString, tag & 31};
    if (tag == 0xc0) return {Token::kNil};
    if (tag == 0xc1) throw damaged("byte {} is no msgpack", position_ - 1);
    if (tag < 0xc4) return {Token::kBool, tag & 1};
    if (tag < 0xc7) return {Token::kBinary, big_endian(1 << (tag - 0xc4))};
    if (tag < 0xca) return {Token::kExtension, big_endian(1 << (tag - 0xc7))};
    if (tag == 0xca)
      return {Token::kFloat, 0, std::bit_cast<float>(static_cast<std::uint32_t>(big_endian(4)))};
    if (tag == 0xcb) return {Token::kFloat, 0, std::bit_cast<double>(big_endian(8))};
    if (tag < 0xd0) return {Token::kInt, big_endian(1 << (tag - 0xcc)), 0, true};
    if (tag < 0xd4) {
      const int unused = 64 - (8 << (tag - 0xd0));
      return {Token::kInt, big_endian(1 << (tag - 0xd0)) << unused >> unused};
    }
    if (tag < 0xd9) return {Token::kExtension, 1 << (tag - 0xd4)};
    if (tag < 0xdc) return {Token::kString, big_endian(1 << (tag - 0xd9))};
    return {tag < 0xde ? Token::kList : Token::kMap, big_endian(2 << (tag & 1))};
  }

  Token expect(Token::Type type) {
    const Token token = next();
    if (token.type != type) throw damaged("the msgpack before byte {} is not what Orbax writes", position_);
    return token;
  }

  std::string read_text(std::int64_t length) {
    Quota(16 * kMiB, "16 MiB in a string").add(length);
    std::string text(take(length));
    if (!simdjson::validate_utf8(text)) throw damaged("the text before byte {} is not UTF-8", position_);
    return text;
  }

  void add(Leaf::Kind kind, Tensor tensor = {}, std::string text = {}) {
    leaves_.add(1);
    for (const Key& key : path_) names_.add(sizeof key + key.text.size());
    tree_.push_back({path_, std::move(tensor), kind, std::move(text)});
  }

  Tensor read_array() {
    expect(Token::kList);
    Shape shape;
    for (std::int64_t left = expect(Token::kList).number; left > 0 && shape.size() <= kMaxRank; --left)
      shape.push_back(expect(Token::kInt).number);
    const std::string name = read_text(expect(Token::kString).number);
    const std::optional<DType> dtype = find_dtype(name);
    if (!dtype)
      throw invalid("{} has the dtype {}, which is not supported", printable(path_), printable(name));
    const std::int64_t length = expect(Token::kBinary).number;
    if (length != checked_bytes(*dtype, shape)) {
      throw damaged("{} has {} bytes, which do not make a {}", printable(path_), length,
                    format_type(*dtype, shape));
    }
    return flat_array(stored_name(path_), *dtype, shape, {extent_.file, advance(length), length});
  }

  void read_extension(std::size_t depth) {
    const std::int64_t type = big_endian(1);
    if (type == 1 || type == 3)
      return add(type == 1 ? Leaf::Kind::kArray : Leaf::Kind::kScalar, read_array());
    if (type == 4) return read_value(depth + 1);  // a tuple
    if (type != 2) throw invalid("{} has the unknown msgpack extension {}", printable(path_), type);
    expect(Token::kList);
    add(Leaf::Kind::kScalar,
        scalar(DType::kComplex128, std::array{expect(Token::kFloat).real, expect(Token::kFloat).real}));
  }

  // An array above 1 GiB is stored as a map of a marker, its shape and its pieces, which were just read as
  // leaves.
  void join_pieces(std::size_t first) {
    Shape shape;
    std::vector<Tensor> pieces;
    for (const Leaf& leaf : std::span(tree_).subspan(first + 1)) {
      if (!leaf.tensor) throw damaged("{} is a malformed chunked array", printable(path_));
      if (leaf.path[path_.size()].text == "chunks") {
        pieces.push_back(leaf.tensor);
      } else if (leaf.tensor.bytes() == sizeof(std::int64_t)) {
        read_box(leaf.tensor, whole(leaf.tensor.shape()),
                 reinterpret_cast<std::byte*>(&shape.emplace_back()));
      }
    }
    tree_.resize(first);
    add(Leaf::Kind::kArray, reshape(concat(pieces, 0), shape));
  }

  void read_children(const Token& container, std::size_t depth) {
    const bool is_list = container.type == Token::kList;
    if (container.number == 0) return add(is_list ? Leaf::Kind::kEmptyList : Leaf::Kind::kEmptyDict);
    Quota(leaves_).add(container.number);  // check the limit before they take any memory
    const std::size_t first = tree_.size();
    for (std::int64_t i = 0; i < container.number; ++i) {
      const Token key = is_list ? Token{Token::kInt, i} : next();
      if (key.type != Token::kString && key.type != Token::kInt)
        throw damaged("the key before byte {} is neither a string nor an integer", position_);
      path_.push_back(
          {key.type == Token::kString ? read_text(key.number) : std::to_string(key.number), is_list});
      read_value(depth + 1);
      path_.pop_back();
    }
    if (tree_[first].path[path_.size()].text == "__msgpack_chunked_array__") join_pieces(first);
  }

  void read_value(std::size_t depth) {
    if (depth > kMaxPathKeys) throw invalid("it is nested deeper than the limit of {}", kMaxPathKeys);
    switch (const Token token = next(); token.type) {
      case Token::kNil:
        return add(Leaf::Kind::kNone);
      case Token::kBool:
        return add(Leaf::Kind::kScalar, scalar(DType::kBool, token.number != 0));
      case Token::kInt:
        return add(
            Leaf::Kind::kScalar,
            scalar(token.is_unsigned && token.number < 0 ? DType::kUint64 : DType::kInt64, token.number));
      case Token::kFloat:
        return add(Leaf::Kind::kScalar, scalar(DType::kFloat64, token.real));
      case Token::kString:
        return add(Leaf::Kind::kString, {}, read_text(token.number));
      case Token::kBinary:
        return add(Leaf::Kind::kArray, flat_array(stored_name(path_), DType::kUint8, {token.number},
                                                  {extent_.file, advance(token.number), token.number}));
      case Token::kExtension: {
        const std::int64_t end = position_ + 1 + token.number;
        read_extension(depth);
        if (position_ != end)
          throw damaged("a msgpack extension ends at byte {}, and not at {}", position_, end);
        return;
      }
      default:
        return read_children(token, depth);
    }
  }

  Extent extent_;
  std::shared_ptr<const InputFile> file_;
  std::int64_t position_ = 0;
  std::string window_;
  std::int64_t window_start_ = 0;
  Path path_;
  Tree tree_;
  Quota leaves_ = leaf_quota();
  Quota names_ = name_quota();
};

}  // namespace

Tree decode_aggregate(const Extent& file) { return Parser(file).parse(); }

}  // namespace tensorferry::orbax
