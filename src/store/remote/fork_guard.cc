#include "store/remote/fork_guard.h"

#include <pthread.h>

namespace tensorferry::remote {
namespace {

// Guards hold this lock shared, and a fork holds it exclusively. The fork goes first, or busy transfers would
// starve it.
pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
thread_local int guard_depth = 0;

// The child's thread has another id than the one that took the lock, and so cannot release it.
[[maybe_unused]] const int kForkHandlers =
    ::pthread_atfork([] { ::pthread_rwlock_wrlock(&fork_lock); }, [] { ::pthread_rwlock_unlock(&fork_lock); },
                     [] { fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP; });

}  // namespace

ForkGuard::ForkGuard() {
  if (guard_depth++ == 0) ::pthread_rwlock_rdlock(&fork_lock);
}

ForkGuard::~ForkGuard() {
  if (--guard_depth == 0) ::pthread_rwlock_unlock(&fork_lock);
}

}  // namespace tensorferry::remote
