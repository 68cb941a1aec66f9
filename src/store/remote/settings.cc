#include "store/remote/settings.h"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "core/error.h"
#include "core/text.h"
#include "store/descriptor.h"

namespace tensorferry::remote {
namespace {

using OwnedFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr std::int64_t kMaxBytes = kMiB;

std::string read_text(std::FILE* file, const std::string& what) {
  std::string text(kMaxBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file));
  if (std::ssize(text) > kMaxBytes)
    throw invalid("{} gives more than the limit of {}", printable(what), format_bytes(kMaxBytes));
  return boost::trim_copy(text);
}

}  // namespace

std::string setting(std::initializer_list<const char*> names, const std::string& otherwise) {
  for (const char* name : names) {
    const char* given = std::getenv(name);
    if (std::string value = boost::trim_copy(std::string(given != nullptr ? given : "")); !value.empty())
      return value;
  }
  return otherwise;
}

std::string path_setting(std::initializer_list<const char*> names, const std::string& otherwise) {
  const std::string path = setting(names, otherwise);
  return (path + "/").starts_with("~/") ? setting({"HOME"}, "/nonexistent") + path.substr(1) : path;
}

bool is_switched_on(const char* name) {
  const std::string value = boost::to_lower_copy(setting({name}));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::string text_of_file(const std::string& path) {
  const OwnedFile file(std::fopen(path.c_str(), "re"), std::fclose);
  if (file) return read_text(file.get(), path);
  if (errno == ENOENT || errno == ENOTDIR) return {};
  throw system_error("read", path);
}

std::string output_of(const std::string& command, const std::string& what) {
  OwnedFile pipe(::popen(command.c_str(), "re"), ::pclose);
  if (!pipe) throw system_error("run", what);
  std::string output = read_text(pipe.get(), what);
  if (::pclose(pipe.release()) != 0) throw Error(Error::Kind::kIo, fmt::format("{} failed", what));
  return output;
}

bool runs_on(std::string_view vendor) {
  for (const char* field : {"sys_vendor", "product_name", "bios_version"}) {
    std::string value;
    std::getline(std::ifstream(std::string("/sys/class/dmi/id/") + field), value);
    if (boost::to_lower_copy(value).find(vendor) != std::string::npos) return true;
  }
  return false;
}

}  // namespace tensorferry::remote
