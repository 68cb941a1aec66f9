// Preloaded into the program, this makes the local disk answer as another file system does. Each variable of the
// environment switches one trait on.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int fail(int number) {
  errno = number;
  return -1;
}

// Returns whether the path of the open file has the variable's value in it.
static int is_named_by(const char* variable, int file) {
  char link[64];
  char path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  return getenv(variable) && readlink(link, path, sizeof path - 1) > 0 && strstr(path, getenv(variable));
}

int close(int file) {
  const int fails = is_named_by("FS_CLOSE_FAILS", file) && (syscall(SYS_fcntl, file, F_GETFL) & O_ACCMODE);
  const int result = syscall(SYS_close, file);
  return fails ? fail(ESTALE) : result;
}

// Each sync of such a file adds a byte to FS_SIGNAL. With FS_GATE, it then waits until that exists.
int fsync(int file) {
  if (is_named_by("FS_WATCHED", file)) {
    const int signal = open(getenv("FS_SIGNAL"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    syscall(SYS_write, signal, ".", 1);
    syscall(SYS_close, signal);
    while (getenv("FS_GATE") && access(getenv("FS_GATE"), F_OK) != 0) usleep(2000);
  }
  return syscall(SYS_fsync, file);
}

// With FS_CREEPS, the program stops itself after each 4 MiB that it has read, until it is continued.
ssize_t pread(int file, void* buffer, size_t size, off_t offset) {
  static _Atomic size_t total;
  const size_t before = atomic_fetch_add(&total, size);
  if (getenv("FS_CREEPS") && before >> 22 != (before + size) >> 22) kill(getpid(), SIGSTOP);
  return syscall(SYS_pread64, file, buffer, size, offset);
}

int fcntl(int file, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  return command == F_SETLK && getenv("FS_NO_LOCKS") ? 0 : syscall(SYS_fcntl, file, command, argument);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  struct stat status;
  const int is_folder = lstat(from, &status) == 0 && S_ISDIR(status.st_mode);
  const char* fixed = getenv("FS_FIXED_FOLDER");
  if (getenv("FS_NO_RENAMES") || (is_folder && getenv("FS_NO_FOLDER_RENAMES"))) return fail(EMFILE);
  if (fixed && (strcmp(from, fixed) == 0 || strcmp(to, fixed) == 0)) return fail(EXDEV);
  if (flags != 0 && getenv("FS_NO_RENAME_FLAGS")) return fail(EINVAL);
  if (getenv("FS_DIES_MOVING_TO") && strcmp(to, getenv("FS_DIES_MOVING_TO")) == 0) _exit(9);
  return syscall(SYS_renameat2, from_folder, from, to_folder, to, flags);
}

int rename(const char* from, const char* to) { return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

int link(const char* from, const char* to) {
  if (getenv("FS_NO_RENAMES") || getenv("FS_NO_FOLDER_RENAMES")) return fail(ENOSYS);
  return syscall(SYS_linkat, AT_FDCWD, from, AT_FDCWD, to, 0);
}
