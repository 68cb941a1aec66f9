// Runs a clean-up when its scope is left.
#pragma once
#include <functional>

namespace tensorferry::remote {

class AtExit {
 public:
  explicit AtExit(std::function<void()> clean_up) : clean_up_(std::move(clean_up)) {}
  AtExit(const AtExit&) = delete;

  ~AtExit() {
    try {
      if (clean_up_) clean_up_();
    } catch (const std::exception&) {
      // The error that ended the scope is the one to report.
    }
  }

  void dismiss() { clean_up_ = nullptr; }

 private:
  std::function<void()> clean_up_;
};

}  // namespace tensorferry::remote
