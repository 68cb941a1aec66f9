#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "format/safetensors/reader.h"
#include "kernel/values.h"
#include "ops/verify/reference.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using nlohmann::json;

constexpr std::int64_t kMaxTokens = 1 << 20;

std::vector<std::int64_t> whole_numbers(const std::string& name, const Tensor& tensor) {
  if (tensor.dtype() > DType::kUint64 || tensor.rank() < 1 || tensor.rank() > 2 || tensor.bytes() == 0 ||
      volume(tensor.shape()) > kMaxTokens) {
    throw invalid("its {} is {}, and must be from 1 to {} integers, as [tokens] or [sequences, tokens]", name,
                  format_type(tensor.dtype(), tensor.shape()), kMaxTokens);
  }
  const std::vector<std::byte> bytes = read_tensor(tensor);
  std::vector<std::int64_t> numbers(volume(tensor.shape()));
  for (std::int64_t i = 0; i < std::ssize(numbers); ++i)
    numbers[i] = std::llround(value_at(bytes.data(), tensor.dtype(), i).first);
  return numbers;
}

Recording from_safetensors(const Location& file) {
  std::map<std::string, Tensor> tensors;
  std::vector<std::string> names;
  for (const Leaf& leaf : safetensors::open_file(file).tree)
    tensors[names.emplace_back(join(leaf.path))] = leaf.tensor;
  const Tensor ids = tensors["input_ids"];
  if (!ids || !tensors["logits"])
    throw invalid("it must hold `input_ids` and `logits`, and holds {}", listed(names, 4));
  Recording recording{whole_numbers("input_ids", ids)};
  const std::int64_t rows = std::ssize(recording.ids);
  for (std::int64_t row = 0; row < rows; ++row) recording.positions.push_back(row % ids.shape().back());
  if (const Tensor& mask = tensors["attention_mask"];
      mask && std::ranges::count(whole_numbers("attention_mask", mask), 0) > 0)
    throw advise(invalid("its attention_mask hides some tokens"), {},
                 "record sequences of one length, with no padding");

  const auto by_row = [&](const std::string& name, Shape shape) {
    const Tensor& tensor = tensors[name];
    if (tensor.rank() > std::ssize(shape) + 1 && is_wide_float(tensor.dtype()) && tensor.bytes() > 0) {
      shape.insert(shape.end(), {rows, tensor.shape().back()});
      if (volume(shape) == volume(tensor.shape()) && tensor.shape().end()[-2] == ids.shape().back())
        return reshape(tensor, shape);
    }
    throw invalid("its {} is {}, and must be floats with a row for each of input_ids{}", name,
                  format_type(tensor.dtype(), tensor.shape()), format_shape(ids.shape()));
  };
  recording.logits = by_row("logits", {});
  if (const Tensor& states = tensors["layer_states"])
    recording.states = by_row("layer_states", {states.rank() > 0 ? states.shape()[0] : 0});
  return recording;
}

// Reads a file's lines a character at a time, because one line may be larger than the budget.
class Lines {
 public:
  struct Iterator {
    using iterator_category = std::input_iterator_tag;
    using value_type = char;
    using difference_type = std::ptrdiff_t;
    using pointer = const char*;
    using reference = char;

    char operator*() const { return lines->peek(); }
    Iterator& operator++() {
      ++lines->position_;
      return *this;
    }
    bool operator==(const Iterator& /*end*/) const { return lines->peek() == '\n'; }

    Lines* lines;
  };

  explicit Lines(const Location& file) : file_(file.open()) {}

  // Goes to the next line that is not blank, if there is one.
  bool next() {
    for (; position_ < file_->entry().size; ++position_) {
      if (std::isspace(static_cast<unsigned char>(peek())) == 0) return true;
      number += peek() == '\n' ? 1 : 0;
    }
    return false;
  }

  std::int64_t number = 1;

 private:
  char peek() {
    if (position_ == start_ + std::ssize(piece_)) {
      start_ = position_;
      piece_.resize(std::min(kMiB, file_->entry().size - start_));
      if (piece_.empty()) return '\n';
      file_->read(start_, std::as_writable_bytes(std::span(piece_)));
    }
    return piece_[position_ - start_];
  }

  std::unique_ptr<InputFile> file_;
  std::string piece_;
  std::int64_t start_ = 0;
  std::int64_t position_ = 0;
};

// A SAX handler, which takes the fields that it needs without building a document.
class GoldenReader {
 public:
  explicit GoldenReader(std::int64_t memory) : memory_(memory) {}

  Recording read(const Location& file) && {
    for (Lines lines(file); lines.next();) {
      try {
        read_line(lines);
      } catch (const json::exception& error) {
        throw advise(
            invalid("line {} is not JSON: {}", lines.number,
                    printable(std::string(error.what()).substr(0, 200))),
            "it is neither safetensors nor MaxText's golden logits, or is cut short, or holds a NaN");
      } catch (const Error& error) {
        throw about(fmt::format("line {}", lines.number), error);
      }
    }
    if (rows_.empty()) throw invalid("it holds no logits");
    recording_.logits = stack(rows_, 0);
    return std::move(recording_);
  }

 private:
  void read_line(Lines& lines) {
    const auto first = static_cast<std::int64_t>(rows_.size());
    const json nothing = json::parse(
        Lines::Iterator{&lines}, Lines::Iterator{&lines},
        [&](int depth, json::parse_event_t event, json& value) { return meet(depth, event, value); });
    const std::int64_t tokens = std::ssize(recording_.ids) - first;
    if (tokens == 0 || rows_.size() != recording_.ids.size())
      throw invalid("it has {} `tokens` and {} rows of `logits`", tokens, std::ssize(rows_) - first);
    for (std::int64_t position = 0; position < tokens; ++position) recording_.positions.push_back(position);
  }

  bool meet(int depth, json::parse_event_t event, const json& value) {
    using Event = json::parse_event_t;
    if (depth > kMaxDepth) throw invalid("it is nested more than {} deep", kMaxDepth);
    if (event == Event::key && depth == 1) key_ = value;
    if (key_ == "pixel_values") throw invalid("it has an image, and the forward pass is for text");
    if (event == Event::value && (key_ == "tokens" || key_ == "logits")) {
      if (key_ == "tokens" ? !value.is_number_integer() : !value.is_number())
        throw invalid("its `{}` hold {}", key_, printable(value.dump().substr(0, 40)));
      key_ == "tokens" ? recording_.ids.push_back(value) : row_.push_back(value);
      recording_.held_bytes += sizeof(float);
      if (recording_.held_bytes > memory_) {
        throw advise(
            invalid("the logits take more than the {} that the budget has for them", format_bytes(memory_)),
            {}, "give a larger --memory, or store them as safetensors");
      }
    }
    if (event == Event::array_end && !row_.empty()) {
      if (!rows_.empty() && rows_[0].shape()[0] != std::ssize(row_))
        throw invalid("it has {} for one token and {} for another", counted(rows_[0].shape()[0], "logit"),
                      row_.size());
      rows_.push_back(literal(DType::kFloat32, {std::ssize(row_)}, std::as_bytes(std::span(row_))));
      row_.clear();
    }
    return event != Event::value && event != Event::array_end && event != Event::object_end;
  }

  static constexpr int kMaxDepth = 16;

  std::int64_t memory_;
  Recording recording_;
  std::string key_;
  std::vector<float> row_;
  std::vector<Tensor> rows_;
};

}  // namespace

Recording open_recording(const Location& file, std::int64_t memory) {
  const std::unique_ptr<InputFile> input = file.open();
  // Text has no zero bytes, and the length of a safetensors header ends in them.
  std::array<char, 8> start{1, 1, 1, 1, 1, 1, 1, 1};
  if (input->entry().size >= std::ssize(start)) input->read(0, std::as_writable_bytes(std::span(start)));
  const bool is_safetensors =
      (start.back() == 0 && start.end()[-2] == 0) || file.path.ends_with(safetensors::kSuffix);
  return naming("cannot take logits from " + file.shown(),
                [&] { return is_safetensors ? from_safetensors(file) : GoldenReader(memory).read(file); });
}

}  // namespace tensorferry
