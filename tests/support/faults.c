/* Preloaded into a test process, makes its I/O below one folder fail. See sweep.py. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static char folder[4096];
static long first, last;
static int error; /* 0 kills the process. */
static atomic_long calls;
static atomic_char watched[65536];

/* The calls from `skip` on fail, `count` of them. */
void faults_arm(const char *path, long skip, long count, int number) {
  strncpy(folder, path, sizeof folder - 1);
  first = skip, last = skip + count, error = number, calls = 0;
}

long faults_calls(void) { return calls; }

static int strikes(void) {
  long call = calls++;
  if (call < first || call >= last) return 0;
  if (!error) kill(getpid(), SIGKILL), pause();
  errno = error;
  return 1;
}

static int below(const char *path) { return *folder && !strncmp(path, folder, strlen(folder)); }
static int is_watched(int fd) { return fd >= 0 && fd < 65536 && watched[fd]; }

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define WRAP(type, name, failure, applies, parameters, ...) \
  type name parameters { return (applies) && strikes() ? failure : REAL(name)(__VA_ARGS__); }
#define WRAP_OPEN(name)                                       \
  int name(const char *path, int flags, ...) {                \
    va_list rest;                                             \
    va_start(rest, flags);                                    \
    int mode = va_arg(rest, int);                             \
    va_end(rest);                                             \
    if (below(path) && strikes()) return -1;                  \
    int fd = REAL(name)(path, flags, mode);                   \
    if (fd >= 0 && fd < 65536) watched[fd] = below(path);     \
    return fd;                                                \
  }

WRAP_OPEN(open)
WRAP_OPEN(open64)
WRAP(DIR *, opendir, NULL, below(p), (const char *p), p)
WRAP(int, stat, -1, below(p), (const char *p, struct stat *s), p, s)
WRAP(int, stat64, -1, below(p), (const char *p, struct stat64 *s), p, s)
WRAP(int, lstat64, -1, below(p), (const char *p, struct stat64 *s), p, s)
WRAP(int, mkdir, -1, below(p), (const char *p, mode_t m), p, m)
WRAP(int, rmdir, -1, below(p), (const char *p), p)
WRAP(int, unlink, -1, below(p), (const char *p), p)
WRAP(int, rename, -1, below(p), (const char *p, const char *q), p, q)
WRAP(int, fsync, -1, is_watched(fd), (int fd), fd)
WRAP(ssize_t, read, -1, is_watched(fd), (int fd, void *b, size_t n), fd, b, n)
WRAP(ssize_t, pread, -1, is_watched(fd), (int fd, void *b, size_t n, off_t o), fd, b, n, o)
WRAP(ssize_t, pread64, -1, is_watched(fd), (int fd, void *b, size_t n, off64_t o), fd, b, n, o)
WRAP(ssize_t, write, -1, is_watched(fd), (int fd, const void *b, size_t n), fd, b, n)
WRAP(ssize_t, writev, -1, is_watched(fd), (int fd, const struct iovec *v, int n), fd, v, n)

int close(int fd) {
  if (is_watched(fd)) watched[fd] = 0;
  return REAL(close)(fd);
}
