// The one exception type that the library throws.
#pragma once
#include <stdexcept>
#include <string>

namespace tensorferry {

// what() says what is wrong, with the numbers, and then the likely cause and the fix where they are known.
// Names that came from a file are escaped in all of these, so they are safe to print.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kInvalid,    // the request or its input cannot be served
    kMismatch,   // the tensors are not those that the model has
    kDamaged,    // stored bytes are missing, truncated or fail their checksum
    kIo,         // the store refused to read or write
    kCancelled,  // the caller asked to stop
  };

  Error(Kind kind, std::string problem, std::string cause = {}, std::string fix = {});

  [[nodiscard]] Kind kind() const noexcept { return kind_; }
  // These return the three parts of what(). The cause and the fix may be empty.
  [[nodiscard]] const std::string& problem() const noexcept { return problem_; }
  [[nodiscard]] const std::string& cause() const noexcept { return cause_; }
  [[nodiscard]] const std::string& fix() const noexcept { return fix_; }

 private:
  Kind kind_;
  std::string problem_, cause_, fix_;
};

}  // namespace tensorferry
