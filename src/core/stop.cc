#include "core/stop.h"

#include <exception>

#include "core/error.h"

namespace tensorferry {
namespace {

thread_local const StopScope* innermost = nullptr;

}  // namespace

StopScope::StopScope(const std::atomic<bool>* flag) : flag_(flag), outer_(std::exchange(innermost, this)) {}

StopScope::~StopScope() { innermost = outer_; }

const StopScope* StopScope::current() { return std::uncaught_exceptions() > 0 ? nullptr : innermost; }

void StopScope::inherit(const StopScope* scope) { innermost = scope; }

void StopScope::throw_if_stopped() {
  for (const StopScope* scope = current(); scope != nullptr; scope = scope->outer_)
    throw_if_cancelled(scope->flag_);
}

}  // namespace tensorferry
