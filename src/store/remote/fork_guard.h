// Keeps a fork from copying a lock that another thread holds, which nothing in the child would ever release.
#pragma once

namespace tensorferry::remote {

// While any ForkGuard lives, fork() waits in every other thread. Put one around code that takes a
// process-wide lock, as libcurl, OpenSSL and the first use of a static do, and never around a wait. Guards
// may nest.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace tensorferry::remote
