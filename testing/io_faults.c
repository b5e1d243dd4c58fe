/* The LD_PRELOAD library of io_faults.py: it makes chosen file operations fail. For 64-bit Linux with glibc. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* In the order of KINDS in io_faults.py, which also mirrors the two structs. */
enum { OPEN, CREATE, READ, WRITE, FSYNC, RENAME, MKDIR, UNLINK, STAT, OPENDIR };
enum { PATH = 2048, RULES = 32 };

struct rule {
  int64_t kinds, error, after, times, seen, failed; /* a free rule has no kinds */
  char pattern[PATH];
};

static struct control {
  int64_t recording;
  char folder[PATH], log[PATH];
  struct rule rules[RULES];
} *control;

/* This file makes its own file operations with syscall(), so that they do not come back to it. */
__attribute__((constructor)) static void attach(void) {
  const char *name = getenv("IO_FAULTS");
  long fd = name ? syscall(SYS_openat, AT_FDCWD, name, O_RDWR) : -1;
  if (fd < 0) return;
  long map = syscall(SYS_mmap, NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0L);
  control = map == -1 ? NULL : (struct control *)map;
  close(fd);
}

/* The path from the control's folder of `name` in the open folder `fd`, or of `fd` itself. NULL if outside. */
static const char *inside(int fd, const char *name, char *full) {
  long length = 0;
  if (!name || *name != '/') {
    char link[40] = "/proc/self/cwd";
    if (fd != AT_FDCWD) snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if ((length = readlink(link, full, PATH - 2)) < 0) return NULL;
    if (name && *name) full[length++] = '/';
  }
  snprintf(full + length, PATH - length, "%s", name ? name : "");
  for (length = strlen(full); length && full[length - 1] == '/';) full[--length] = 0;
  length = strlen(control->folder);
  if (strncmp(full, control->folder, length) || strstr(full, "/../")) return NULL;
  return !full[length] ? "." : full[length] == '/' ? full + length + 1 : NULL;
}

static void record(int kind, int error, const char *path) {
  char line[PATH + 40];
  int length = snprintf(line, sizeof line, "%d %d %s", kind, error, path);
  long fd = syscall(SYS_openat, AT_FDCWD, control->log, O_WRONLY | O_APPEND | O_CLOEXEC);
  syscall(SYS_write, fd, line, length + 1L);
  close(fd);
}

/* Whether this call is to fail. If so, errno is set. */
static int fails(int kind, int fd, const char *name) {
  if (!control) return 0;
  int64_t watched = control->recording;
  for (int i = 0; i < RULES; i++) watched |= control->rules[i].kinds >> kind & 1;
  if (!watched) return 0;
  char full[PATH];
  int before = errno, error = 0;
  const char *path = inside(fd, name, full);
  for (struct rule *rule = control->rules; path && !error && rule < control->rules + RULES; rule++) {
    if (!(rule->kinds >> kind & 1) || fnmatch(rule->pattern, path, 0)) continue;
    int64_t number = __atomic_fetch_add(&rule->seen, 1, __ATOMIC_SEQ_CST) - rule->after;
    if (number < 0 || (rule->times >= 0 && number >= rule->times)) continue;
    __atomic_fetch_add(&rule->failed, 1, __ATOMIC_SEQ_CST);
    error = rule->error;
  }
  if (path && control->recording) record(kind, error, path);
  errno = error ? error : before;
  return error;
}

/* glibc keeps the __xstat family, which manylinux wheels call, only under old versions. */
static void *original(const char *name) {
  const char *versions[] = {"GLIBC_2.2.5", "GLIBC_2.4", "GLIBC_2.17"};
  void *found = dlsym(RTLD_NEXT, name);
  for (int i = 0; !found && i < 3; i++) found = dlvsym(RTLD_NEXT, name, versions[i]);
  return found;
}

/* Each of these functions takes at most six integers or pointers, all in registers, so one signature fits. */
#define WRAP(name, failure, kind, fd, path)                                  \
  long wrap_##name(long, long, long, long, long, long) __asm__(#name);       \
  long wrap_##name(long a, long b, long c, long d, long e, long f) {         \
    static long (*real)(long, long, long, long, long, long);                 \
    if (!real) real = original(#name);                                       \
    return fails(kind, fd, (const char *)(path)) ? failure : real(a, b, c, d, e, f); \
  }
#define BY_PATH(name, kind) WRAP(name, -1, kind, AT_FDCWD, a)
#define BY_FD(name, kind) WRAP(name, -1, kind, a, 0)
#define BY_BOTH(name, kind) WRAP(name, -1, kind, a, b)
#define AND_64(wrap, name, ...) wrap(name, __VA_ARGS__) wrap(name##64, __VA_ARGS__)
#define OPENING(flags) ((flags) & (O_ACCMODE | O_CREAT) ? CREATE : OPEN)

AND_64(BY_PATH, open, OPENING(b))
BY_PATH(__open_2, OPENING(b))
BY_PATH(__open64_2, OPENING(b))
AND_64(BY_BOTH, openat, OPENING(c))
BY_BOTH(__openat_2, OPENING(c))
BY_BOTH(__openat64_2, OPENING(c))
AND_64(WRAP, fopen, 0, strpbrk((char *)b, "wa+") ? CREATE : OPEN, AT_FDCWD, a)

BY_FD(read, READ)
BY_FD(readv, READ)
AND_64(BY_FD, pread, READ)
AND_64(BY_FD, preadv, READ)
BY_FD(preadv64v2, READ)
AND_64(WRAP, mmap, -1, READ, d & MAP_ANONYMOUS ? -1 : e, 0)
WRAP(fread, 0, READ, fileno((FILE *)d), 0)

BY_FD(write, WRITE)
BY_FD(writev, WRITE)
AND_64(BY_FD, pwrite, WRITE)
AND_64(BY_FD, pwritev, WRITE)
BY_FD(pwritev64v2, WRITE)
AND_64(BY_FD, ftruncate, WRITE)
AND_64(BY_FD, sendfile, WRITE)
WRAP(copy_file_range, -1, WRITE, c, 0)
WRAP(fwrite, 0, WRITE, fileno((FILE *)d), 0)

BY_FD(fsync, FSYNC)
BY_FD(fdatasync, FSYNC)
BY_PATH(rename, RENAME)
BY_BOTH(renameat, RENAME)
BY_BOTH(renameat2, RENAME)
BY_PATH(mkdir, MKDIR)
BY_BOTH(mkdirat, MKDIR)
BY_PATH(unlink, UNLINK)
BY_PATH(rmdir, UNLINK)
BY_BOTH(unlinkat, UNLINK)

AND_64(BY_PATH, stat, STAT)
AND_64(BY_PATH, lstat, STAT)
AND_64(BY_FD, fstat, STAT)
AND_64(BY_BOTH, fstatat, STAT)
BY_BOTH(statx, STAT)
AND_64(WRAP, __xstat, -1, STAT, AT_FDCWD, b)
AND_64(WRAP, __lxstat, -1, STAT, AT_FDCWD, b)
AND_64(WRAP, __fxstat, -1, STAT, b, 0)
AND_64(WRAP, __fxstatat, -1, STAT, b, c)

WRAP(opendir, 0, OPENDIR, AT_FDCWD, a)
WRAP(fdopendir, 0, OPENDIR, a, 0)
