// The one exception type that the library throws.
#pragma once
#include <stdexcept>
#include <string>

namespace tensorferry {

// what() says what is wrong, with the numbers, then the likely cause and the way to mend it, if known.
// Names that came from a file are escaped in it, so it is safe to print.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kInvalid,    // the request or its input cannot be served
    kMismatch,   // the tensors are not those that the model has
    kDamaged,    // stored bytes are missing, cut short or fail their checksum
    kIo,         // the store refused to read or write
    kCancelled,  // the caller asked to stop
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace tensorferry
