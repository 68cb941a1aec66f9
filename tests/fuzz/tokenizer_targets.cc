#include "format/hf/token_ids.h"
#include "target.h"

namespace tensorferry::fuzz {
namespace {

// The first line names the file, and the rest is its text.
const Target kTokenIds("tokens", [](const std::string& bytes) {
  const std::size_t end = bytes.find('\n');
  TokenIds ids;
  add_token_ids(bytes.substr(0, end), bytes.substr(end + 1), ids);
  ensure(ids.ordinary >= 0 && (ids.added.empty() || ids.added.begin()->first >= 0));
});

}  // namespace
}  // namespace tensorferry::fuzz
