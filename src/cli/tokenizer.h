// Turns text into tokens and back. Only the Python package can supply one.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

namespace tensorferry::cli {

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;
  [[nodiscard]] virtual std::vector<std::int64_t> encode(const std::string& text) const = 0;
  [[nodiscard]] virtual std::string decode(const std::vector<std::int64_t>& ids) const = 0;
};

}  // namespace tensorferry::cli
