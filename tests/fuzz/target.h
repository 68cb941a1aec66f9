// The parsers that libFuzzer drives, and that the unit tests run on the inputs kept in corpus/NAME.
#pragma once
#include <map>
#include <stdexcept>
#include <string>

#include "tensorferry/error.h"

namespace tensorferry::fuzz {

inline void ensure(bool holds, const char* what = "a result is inconsistent") {
  if (!holds) throw std::logic_error(what);
}

// Defining one registers it. `parse` may throw Error; any other exception is a finding.
struct Target {
  using Parse = void (*)(const std::string& bytes);

  Target(const std::string& name, Parse parse) { all()[name] = parse; }

  static std::map<std::string, Parse>& all() {
    static std::map<std::string, Parse> targets;
    return targets;
  }

  // False if the input was refused.
  static bool run(const std::string& name, const std::string& bytes) {
    try {
      all().at(name)(bytes);
      return true;
    } catch (const Error&) {
      return false;
    }
  }
};

}  // namespace tensorferry::fuzz
