#include "python/saving.h"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "core/names.h"
#include "core/stop.h"
#include "core/text.h"

namespace tensorferry::python {
namespace {

class PythonProcessGroup final : public ProcessGroup {
 public:
  explicit PythonProcessGroup(nb::handle channel)
      : channel_(keep(nb::borrow(channel))),
        rank_(nb::cast<int>(channel.attr("rank"))),
        size_(nb::cast<int>(channel.attr("size"))) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

 private:
  static nb::bytes bytes_from(const std::string& text) { return nb::bytes(text.data(), text.size()); }

  static std::string text_of(nb::handle object) {
    const auto bytes = nb::cast<nb::bytes>(object);
    return {bytes.c_str(), bytes.size()};
  }

  std::vector<std::string> gather(std::string message, int leader) override try {
    const nb::gil_scoped_acquire gil;
    std::vector<std::string> messages;
    for (const nb::handle each : channel_->attr("gather")(bytes_from(message), leader))
      messages.push_back(text_of(each));
    return messages;
  } catch (const nb::python_error&) {
    StopScope::throw_if_stopped();
    throw;
  }

  Reply scatter(const Verdict* verdict) override try {
    const nb::gil_scoped_acquire gil;
    nb::object common = nb::none();
    nb::dict own;
    if (verdict != nullptr) {
      common = bytes_from(verdict->common);
      for (const auto& [rank, text] : verdict->own) own[nb::cast(rank)] = bytes_from(text);
    }
    const nb::object reply = channel_->attr("scatter")(common, own);
    return {text_of(reply[0]), text_of(reply[1])};
  } catch (const nb::python_error&) {
    StopScope::throw_if_stopped();
    throw;
  }

  std::shared_ptr<nb::object> channel_;
  int rank_;
  int size_;
};

}  // namespace

std::shared_ptr<ProcessGroup> group_from(nb::handle channel) {
  return channel.is_none() ? std::make_shared<ProcessGroup>() : std::make_shared<PythonProcessGroup>(channel);
}

OrbaxOptions orbax_options(const std::optional<std::string>& compress, int zarr, bool ocdbt) {
  if (zarr != 2 && zarr != 3) throw std::invalid_argument(fmt::format("zarr is 2 or 3, not {}", zarr));
  if (!compress) return {Compression::kAuto, zarr, ocdbt};
  const auto* name = std::ranges::find(kCompressionNames, *compress);
  if (name == kCompressionNames.end())
    throw std::invalid_argument(
        fmt::format("compress is 'none', 'zstd' or 'planes', not '{}'", printable(*compress)));
  return {static_cast<Compression>(name - kCompressionNames.begin()), zarr, ocdbt};
}

FileContents file_contents(const nb::dict& files) {
  FileContents contents;
  for (const auto& [name, content] : files) {
    const auto bytes = nb::cast<nb::bytes>(content);
    contents.emplace(nb::cast<std::string>(name), std::string(bytes.c_str(), bytes.size()));
  }
  return contents;
}

}  // namespace tensorferry::python
