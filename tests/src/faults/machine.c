// Preloaded into a member, to give it a disk and a clock that the harness controls.
//
// FAULTS_CONTROL names a file that holds `struct control`, which the harness rewrites at any time. Every sync also notes
// the file's durable length in an extended attribute, so that the harness can later take away what was never synced.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

struct control {
    int64_t sync_delay_millis;
    int64_t is_full;
    int64_t clock_skew_seconds;
};

static const struct control healthy;
static const volatile struct control *control = &healthy;

#define REAL(name)                                                                                                     \
    static __typeof__(name) *real;                                                                                     \
    if (!real)                                                                                                         \
    real = (__typeof__(name) *)dlsym(RTLD_NEXT, #name)

static void die(const char *what) {
    perror(what);
    abort();
}

__attribute__((constructor)) static void start(void) {
    const char *path = getenv("FAULTS_CONTROL");
    int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    void *mapped = mmap(NULL, sizeof(struct control), PROT_READ, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        die("cannot map FAULTS_CONTROL");
    control = mapped;
    close(fd);
}

// The member's own log, on standard error, is on another disk.
static int has_no_room(int fd) {
    struct stat file;
    if (!control->is_full || fd <= STDERR_FILENO || fstat(fd, &file) || !S_ISREG(file.st_mode))
        return 0;
    errno = ENOSPC;
    return 1;
}

ssize_t write(int fd, const void *bytes, size_t count) {
    REAL(write);
    return has_no_room(fd) ? -1 : real(fd, bytes, count);
}

ssize_t pwrite(int fd, const void *bytes, size_t count, off_t offset) {
    REAL(pwrite);
    return has_no_room(fd) ? -1 : real(fd, bytes, count, offset);
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
    REAL(pwrite64);
    return has_no_room(fd) ? -1 : real(fd, bytes, count, offset);
}

// A sync covers only what was written before it began.
static int sync_and_note(int fd, int (*real)(int)) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct stat file;
    if (fstat(fd, &file))
        return -1;
    if (control->sync_delay_millis)
        usleep((useconds_t)control->sync_delay_millis * 1000);
    if (real(fd))
        return -1;
    if (S_ISREG(file.st_mode)) {
        int64_t noted = -1, length = file.st_size;
        pthread_mutex_lock(&lock);
        fgetxattr(fd, "user.synced", &noted, sizeof noted);
        if (length > noted && fsetxattr(fd, "user.synced", &length, sizeof length, 0))
            die("cannot set an extended attribute; point TMPDIR at a file system that has them");
        pthread_mutex_unlock(&lock);
    }
    return 0;
}

int fsync(int fd) {
    REAL(fsync);
    return sync_and_note(fd, real);
}

int fdatasync(int fd) {
    REAL(fdatasync);
    return sync_and_note(fd, real);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    REAL(clock_gettime);
    int result = real(clock, time);
    if (!result && clock == CLOCK_REALTIME)
        time->tv_sec += control->clock_skew_seconds;
    return result;
}
