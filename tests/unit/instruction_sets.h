#pragma once
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <functional>

namespace tensorferry {

// Runs `test` once for each instruction set that the kernels can dispatch to on this processor.
inline void on_every_target(const std::function<void()>& test) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace tensorferry
