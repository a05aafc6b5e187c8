/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * An entry of the cache is never changed, only replaced, so readers need no
 * lock.  Nor is it synced: the checks find one that a crash has left unwritten.
 */

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "xg_unpacked_store.h"
#include "kaslr/kaslr.h"

/* An entry's name is its source's digest, in hex. */
#define NAME_LENGTH 32
/* Only the holder of the folder's lock writes this file. */
#define PARTIAL "partial"

#define OPEN_COPY   (O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)
#define OPEN_FOLDER (O_RDONLY | O_DIRECTORY | O_CLOEXEC)

static void __attribute__((format(printf, 2, 3)))
warn(const struct unpacked_store *store, const char *format, ...)
{
    char *message;
    va_list args;

    va_start(args, format);
    if ( vasprintf(&message, format, args) >= 0 )
    {
        store->warn(store->context, message);
        free(message);
    }
    va_end(args);
}

static bool is_earlier(struct timespec a, struct timespec b)
{
    return a.tv_sec != b.tv_sec ? a.tv_sec < b.tv_sec : a.tv_nsec < b.tv_nsec;
}

/*
 * Returns NULL, or what is wrong.  @kernel is the file that the copy lies
 * beside, or NULL in the cache.  The loader reads the mapping more than once,
 * so nobody else may be able to change it.
 */
static const char *map_copy(int fd, const struct stat *kernel,
                            struct unpacked_source *source,
                            struct unpacked_copy *copy)
{
    enum unpacked_proof proof = UNPACKED_BY_BYTES;
    const char *fault;
    struct stat status;
    void *file;

    if ( fstat(fd, &status) || !S_ISREG(status.st_mode) )
        return "is no plain file";

    if ( status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) )
        return "can be changed by other users";

    if ( !status.st_size )
        return "is cut short";

    if ( (uint64_t)status.st_size > KASLR_MAX_IMAGE_SIZE + source->size )
        return "is too large";

    /* Reading a whole bzImage is slow, so only a newer one is read. */
    if ( kernel )
        proof = is_earlier(status.st_mtim, kernel->st_mtim) ? UNPACKED_BY_DIGEST
                                                            : UNPACKED_BY_ENDS;

    file = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if ( file == MAP_FAILED )
        return "cannot be read";

    /* A bad sector fails here, not with SIGBUS.  Linux 5.13 says EINVAL. */
    if ( madvise(file, status.st_size, MADV_POPULATE_READ) && errno != EINVAL )
        fault = "cannot be read";
    else
        fault = unpacked_check(file, status.st_size, source, proof);

    if ( fault )
        munmap(file, status.st_size);
    else
    {
        struct unpacked_header *header = file;

        *copy = (struct unpacked_copy){
            file, header + 1, status.st_size, header->payload_size
        };
    }

    return fault;
}

static bool find_beside(const struct unpacked_store *store,
                        struct unpacked_source *source, const char *path,
                        struct unpacked_copy *copy)
{
    char real[PATH_MAX], beside[PATH_MAX + sizeof(UNPACKED_PREFIX)];
    const char *name, *fault = "is a link, or cannot be opened";
    struct stat kernel;
    int fd;

    if ( !realpath(path, real) ||
         strncmp(real, store->packaged, strlen(store->packaged)) ||
         stat(real, &kernel) )
        return false;

    name = strrchr(real, '/') + 1;
    snprintf(beside, sizeof(beside), "%.*s" UNPACKED_PREFIX "%s",
             (int)(name - real), real, name);

    fd = open(beside, OPEN_COPY);
    if ( fd < 0 && (errno == ENOENT || errno == ENAMETOOLONG) )
        return false;

    if ( fd >= 0 )
    {
        fault = map_copy(fd, &kernel, source, copy);
        close(fd);
    }

    if ( fault )
        warn(store, "%s %s, so it is not used; install the kernel again, or "
             "delete that file", beside, fault);

    return !fault;
}

static void name_entry(char name[NAME_LENGTH + 1],
                       struct unpacked_source *source)
{
    const uint64_t *digest = unpacked_digest(source);

    snprintf(name, NAME_LENGTH + 1, "%016"PRIx64"%016"PRIx64, digest[1],
             digest[0]);
}

/* The kernels in the cache are secrets, and other guests boot them. */
static bool is_private(int folder)
{
    struct stat status;

    return !fstat(folder, &status) && status.st_uid == geteuid() &&
           !(status.st_mode & (S_IRWXG | S_IRWXO));
}

static bool find_cached(const struct unpacked_store *store,
                        struct unpacked_source *source,
                        struct unpacked_copy *copy)
{
    int fd = -1, folder = open(store->cache, OPEN_FOLDER);
    char name[NAME_LENGTH + 1];
    const char *fault = NULL;

    if ( folder < 0 )
        return false;

    name_entry(name, source);
    if ( is_private(folder) && (fd = openat(folder, name, OPEN_COPY)) >= 0 )
    {
        fault = map_copy(fd, NULL, source, copy);
        if ( fault )
        {
            warn(store, "%s/%s %s, so the kernel is unpacked again; if this "
                 "recurs, check dom0's disk", store->cache, name, fault);
            unlinkat(folder, name, 0);
        }
        else
            futimens(fd, NULL);     /* Eviction goes by this time. */
        close(fd);
    }
    close(folder);

    return fd >= 0 && !fault;
}

bool unpacked_find(const struct unpacked_store *store,
                   struct unpacked_source *source, const char *path,
                   struct unpacked_copy *copy)
{
    return (path && find_beside(store, source, path, copy)) ||
           find_cached(store, source, copy);
}

/* Evicts the entries that were used longest ago.  Returns 0 or an errno. */
static int make_room(const struct unpacked_store *store, DIR *folder,
                     uint64_t wanted)
{
    for ( ; ; )
    {
        char oldest[NAME_LENGTH + 1] = "";
        struct timespec used = {};
        uint64_t count = 1, bytes = wanted;
        const struct dirent *entry;
        struct stat status;

        for ( rewinddir(folder); (entry = readdir(folder)); )
        {
            const char *name = entry->d_name;

            if ( strspn(name, "0123456789abcdef") != NAME_LENGTH ||
                 name[NAME_LENGTH] ||
                 fstatat(dirfd(folder), name, &status, AT_SYMLINK_NOFOLLOW) )
                continue;

            count++;
            bytes += status.st_size;
            if ( !*oldest || is_earlier(status.st_mtim, used) )
            {
                memcpy(oldest, name, NAME_LENGTH);
                used = status.st_mtim;
            }
        }

        if ( !*oldest ||
             (count <= store->max_entries && bytes <= store->max_bytes) )
            return 0;

        if ( unlinkat(dirfd(folder), oldest, 0) && errno != ENOENT )
            return errno;
    }
}

/* Returns 0 or an errno. */
static int write_all(int fd, const void *bytes, size_t size)
{
    while ( size )
    {
        ssize_t done = write(fd, bytes, size);

        if ( done < 0 && errno == EINTR )
            continue;
        if ( done <= 0 )
            return done ? errno : EIO;

        bytes = (const uint8_t *)bytes + done;
        size -= done;
    }

    return 0;
}

/* Returns 0 or an errno. */
static int write_entry(int folder, struct unpacked_source *source,
                       const void *payload, size_t size)
{
    struct unpacked_header header = unpacked_header(source, payload, size);
    char name[NAME_LENGTH + 1];
    int error, fd = openat(folder, PARTIAL,
                           O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    if ( fd < 0 )
        return errno;

    error = write_all(fd, &header, sizeof(header)) ?:
            write_all(fd, payload, size) ?:
            write_all(fd, source->bytes, source->size);
    if ( close(fd) && !error )
        error = errno;

    name_entry(name, source);
    if ( !error && renameat(folder, PARTIAL, folder, name) )
        error = errno;
    if ( error )
        unlinkat(folder, PARTIAL, 0);

    return error;
}

/* A write past the process's own limit would end it with SIGXFSZ. */
static uint64_t largest_entry(const struct unpacked_store *store)
{
    struct rlimit limit;

    if ( !getrlimit(RLIMIT_FSIZE, &limit) &&
         limit.rlim_cur < store->max_entry_bytes )
        return limit.rlim_cur;

    return store->max_entry_bytes;
}

/* The caller holds the lock.  Returns 0 or an errno. */
static int add_entry(const struct unpacked_store *store, DIR *folder,
                     struct unpacked_source *source, const void *payload,
                     size_t size)
{
    uint64_t wanted = sizeof(struct unpacked_header) + size + source->size;
    struct statvfs disk;

    if ( wanted > largest_entry(store) )
        return EFBIG;

    /* A writer that was killed has left its file. */
    unlinkat(dirfd(folder), PARTIAL, 0);

    /* A file system without a size, such as ramfs, reports no blocks. */
    if ( !fstatvfs(dirfd(folder), &disk) && disk.f_blocks &&
         (uint64_t)disk.f_bavail * disk.f_frsize < wanted + store->keep_free )
        return ENOSPC;

    return make_room(store, folder, wanted) ?:
           write_entry(dirfd(folder), source, payload, size);
}

/* Makes the folder and its parent if they are missing.  Sets errno. */
static DIR *open_cache(const struct unpacked_store *store)
{
    char parent[PATH_MAX];

    snprintf(parent, sizeof(parent), "%.*s",
             (int)(strrchr(store->cache, '/') - store->cache), store->cache);
    if ( (mkdir(parent, 0755) && errno != EEXIST) ||
         (mkdir(store->cache, 0700) && errno != EEXIST) )
        return NULL;

    return opendir(store->cache);
}

void unpacked_keep(const struct unpacked_store *store,
                   struct unpacked_source *source, const void *payload,
                   size_t size)
{
    DIR *folder = open_cache(store);
    int error = 0;

    /* A link to /dev/null in the folder's place turns the cache off. */
    if ( !folder )
        error = errno == ENOTDIR ? 0 : errno;
    else if ( !is_private(dirfd(folder)) )
        warn(store, "%s is open to other users, so no kernel is cached and "
             "starts are slower; delete that folder", store->cache);
    /* No start waits for another.  The next one will add the entry. */
    else if ( flock(dirfd(folder), LOCK_EX | LOCK_NB) )
        error = errno == EWOULDBLOCK ? 0 : errno;
    else
    {
        error = add_entry(store, folder, source, payload, size);
        /* A child that another thread has forked would hold the lock on. */
        flock(dirfd(folder), LOCK_UN);
    }

    if ( folder )
        closedir(folder);

    if ( error == EFBIG )
        warn(store, "the kernel is too large for %s, so starts are slower; the "
             "cache and \"ulimit -f\" allow an entry %"PRIu64" KiB",
             store->cache, largest_entry(store) >> 10);
    else if ( error )
        warn(store, "the kernel cannot be cached in %s (%s), so starts are "
             "slower; make room there, or turn the cache off with a link to "
             "/dev/null in its place", store->cache, strerror(error));
}
