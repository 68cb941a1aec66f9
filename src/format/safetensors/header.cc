#include "format/safetensors/header.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <cstring>

#include "core/json.h"
#include "core/knowledge.h"
#include "core/path.h"
#include "store/store.h"

namespace tensorferry::safetensors {
namespace {

constexpr std::int64_t kLeastPadding = 8;

constexpr const char* kUnfinished = "a download or copy did not finish.";

Error truncated(std::int64_t present, std::int64_t needed) {
  return advise(damaged("it is truncated: it has {} bytes, and {} are needed", present, needed), kUnfinished);
}

// Stops one past the largest rank, which is enough to refuse it.
Shape read_numbers(simdjson::ondemand::value list) {
  Shape numbers;
  for (const std::int64_t number : list.get_array()) {
    if (numbers.size() <= kMaxRank) numbers.push_back(number);
  }
  return numbers;
}

std::size_t keys_in(std::string_view name) { return std::ranges::count(name, '/') + 1; }

TensorEntry read_entry(std::string_view name, simdjson::ondemand::object fields) try {
  const std::string_view spelling = fields["dtype"];
  const std::optional<DType> dtype = find_dtype(spelling, &DTypeInfo::safetensors);
  if (!dtype) throw invalid("the dtype {} is not supported", printable(spelling));
  const Shape shape = read_numbers(fields["shape"]);
  const Shape span = read_numbers(fields["data_offsets"]);
  const std::int64_t length = checked_bytes(*dtype, shape);
  if (span.size() != 2 || span[0] < 0 || span[1] < 0 || span[1] > kMaxTensorBytes ||
      span[1] - span[0] != length) {
    throw damaged("{} takes {} bytes, and its offsets are {}", format_type(*dtype, shape), length,
                  format_shape(span));
  }
  return {std::string(name), *dtype, shape, span[0], length};
} catch (const Error& error) {
  throw about(printable(name), error);
}

}  // namespace

void TensorQuota::add(std::string_view name) {
  if (name.size() > kMaxTensorNameBytes || keys_in(name) > kMaxPathKeys) {
    throw invalid("the name {}... has {} bytes and {}, and the limits are {} and {}",
                  printable(name.substr(0, 60)), name.size(),
                  counted(static_cast<std::int64_t>(keys_in(name)), "key"), kMaxTensorNameBytes,
                  kMaxPathKeys);
  }
  leaves_.add(1);
  names_.add(name.size() + keys_in(name) * sizeof(Key));
}

std::int64_t head_size(std::string_view start, std::int64_t file_size) {
  if (file_size == 0) throw advise(damaged("it is empty"), kUnfinished);
  if (is_lfs_pointer(start)) throw lfs_pointer_error("it");
  if (std::ssize(start) <= kLengthBytes) throw truncated(file_size, kLengthBytes + 2);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (length > kMaxJsonBytes || length < 2) {
    std::string_view cause;
    if (start.starts_with("PK")) cause = "it is a zip archive, such as torch.save writes.";
    if (start.starts_with("GGUF")) cause = "it is a GGUF file.";
    if (start.starts_with("<")) cause = "it is a web page that was saved in place of the download.";
    throw advise(
        damaged(
            "it is no safetensors file: it does not start with a header length within the limit of {} bytes",
            kMaxJsonBytes),
        cause);
  }
  const std::int64_t size = kLengthBytes + static_cast<std::int64_t>(length);
  if (size > file_size) throw truncated(file_size, size);
  return size;
}

std::vector<TensorEntry> decode_head(const std::string& head, std::int64_t file_size, std::string* maker) {
  std::vector<TensorEntry> entries;
  try {
    simdjson::ondemand::parser parser;
    simdjson::ondemand::document document =
        parser.iterate(&head[kLengthBytes], head.size() - kLengthBytes, head.capacity() - kLengthBytes);
    TensorQuota quota;
    for (auto field : document.get_object()) {
      const std::string_view name = field.unescaped_key();
      if (name == "__metadata__") {
        std::string_view format;
        if (maker != nullptr && field.value()["format"].get(format) == simdjson::SUCCESS) *maker = format;
        continue;
      }
      quota.add(name);
      entries.push_back(read_entry(name, field.value()));
    }
    if (document.current_location().error() == simdjson::SUCCESS)
      throw damaged("its header goes on after its JSON");
  } catch (const simdjson::simdjson_error& error) {
    throw damaged("its header is malformed: {}", error.what());
  }
  const auto position = [](const TensorEntry& entry) { return std::pair(entry.offset, entry.length); };
  if (!std::ranges::is_sorted(entries, {}, position)) std::ranges::stable_sort(entries, {}, position);
  std::int64_t end = 0;
  for (const TensorEntry& entry : entries) {
    if (entry.offset != end) {
      throw damaged("{} starts at byte {} of the data, and the tensor before it ends at {}",
                    printable(entry.name), entry.offset, end);
    }
    end += entry.length;
  }
  end += std::ssize(head);
  if (end > file_size) throw truncated(file_size, end);
  if (end < file_size) throw damaged("it has {} bytes, and its tensors end at {}", file_size, end);
  return entries;
}

bool has_our_padding(std::string_view head) {
  return std::ssize(head) % kPageBytes == 0 && head.ends_with(std::string(kLeastPadding, ' '));
}

std::string encode_head(std::span<const TensorEntry> entries) {
  std::string head(kLengthBytes, '\0');
  head += R"({"__metadata__":{"format":"pt"})";
  for (const TensorEntry& entry : entries) {
    head += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                        json_string(entry.name), info(entry.dtype).safetensors, fmt::join(entry.shape, ","),
                        entry.offset, entry.offset + entry.length);
  }
  head += '}';
  head.resize(round_up(std::ssize(head) + kLeastPadding, kPageBytes), ' ');
  const std::int64_t length = std::ssize(head) - kLengthBytes;
  if (length > kMaxJsonBytes) {
    throw invalid("a header for {} would have {} bytes, and the limit of safetensors is {}",
                  counted(std::ssize(entries), "tensor"), length, kMaxJsonBytes);
  }
  std::memcpy(head.data(), &length, sizeof length);
  return head;
}

}  // namespace tensorferry::safetensors
