/* SPDX-License-Identifier: MIT */
/* Unpacked copies and their cache, on real files in the working folder. */

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "xg_unpacked_store.h"

#define HEADER  sizeof(struct unpacked_header)
#define LARGEST (3 * UNPACKED_END_SIZE)

struct kernel {
    struct unpacked_source source;
    size_t size;
    uint8_t packed[LARGEST], payload[4096];
};

static struct kernel kernels[8];
static char cache[PATH_MAX], packaged[PATH_MAX], warning[2 * PATH_MAX];
static struct unpacked_store store;

/* The disk is full after this many more bytes. */
static size_t room = SIZE_MAX;

ssize_t __real_write(int fd, const void *bytes, size_t size);

ssize_t __wrap_write(int fd, const void *bytes, size_t size)
{
    if ( !room )
    {
        errno = ENOSPC;
        return -1;
    }

    size = size < room ? size : room;
    room -= size;

    return __real_write(fd, bytes, size);
}

static void note(void *context, const char *message)
{
    snprintf(warning, sizeof(warning), "%s", message);
}

/* Was the last warning one with these words?  It is forgotten. */
static bool warned(const char *words)
{
    bool found = strstr(warning, words);

    *warning = '\0';

    return found;
}

static struct kernel *make_kernel(unsigned int i, size_t packed_size)
{
    struct kernel *kernel = &kernels[i];

    kernel->size = 1 + below(sizeof(kernel->payload));
    some_bytes(kernel->payload, kernel->size);
    some_bytes(kernel->packed, packed_size);
    kernel->source = (struct unpacked_source){ kernel->packed, packed_size };

    return kernel;
}

/* Each run has a cache of its own, whose parent is missing too. */
static void begin(void)
{
    char here[PATH_MAX / 2];

    CHECK(getcwd(here, sizeof(here)));
    snprintf(cache, sizeof(cache), "%s/%lu/kernels", here, seed);
    snprintf(packaged, sizeof(packaged), "%s/", here);
    store = (struct unpacked_store){ cache, packaged, 8, 1 << 20, 1 << 20, 0, note };
    for ( unsigned int i = 0; i < 8; i++ )
        make_kernel(i, 16 + below(2000));
    *warning = '\0';
}

static void keep(struct kernel *kernel)
{
    unpacked_keep(&store, &kernel->source, kernel->payload, kernel->size);
}

/* Whatever is found must be the kernel's own payload. */
static bool find(struct kernel *kernel, const char *path)
{
    struct unpacked_copy copy;

    if ( !unpacked_find(&store, &kernel->source, path, &copy) )
        return false;

    CHECK(copy.payload_size == kernel->size &&
          !memcmp(copy.payload, kernel->payload, kernel->size));
    munmap(copy.file, copy.file_size);

    return true;
}

static const char *in_cache(const char *name)
{
    static char path[2 * PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", cache, name);

    return path;
}

static const char *entry_of(struct kernel *kernel)
{
    const uint64_t *digest = unpacked_digest(&kernel->source);
    char name[33];

    snprintf(name, sizeof(name), "%016lx%016lx", digest[1], digest[0]);

    return in_cache(name);
}

/* Counts the cache's files, all of which must be private. */
static unsigned int count_files(uint64_t *bytes)
{
    DIR *folder = opendir(cache);
    unsigned int count = 0;
    struct dirent *entry;
    struct stat status;

    while ( (entry = readdir(folder)) )
        if ( entry->d_type == DT_REG )
        {
            CHECK(!stat(in_cache(entry->d_name), &status));
            CHECK((status.st_mode & 0777) == 0600);
            count++;
            if ( bytes )
                *bytes += status.st_size;
        }
    closedir(folder);

    return count;
}

static void set_time(const char *path, time_t time)
{
    CHECK(!utimensat(AT_FDCWD, path, (struct timespec[]){ { time }, { time } }, 0));
}

static void put_file(const char *path, const void *bytes, size_t size, time_t time)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);

    CHECK(write(fd, bytes, size) == (ssize_t)size && !close(fd));
    set_time(path, time);
}

/* The buffer has its exact size, so that ASan sees any step outside. */
static uint8_t *make_copy(struct kernel *kernel, bool cached, size_t *size)
{
    struct unpacked_header header = unpacked_header(&kernel->source, kernel->payload, kernel->size);
    size_t tail = cached ? kernel->source.size : 0;
    uint8_t *file = malloc(*size = HEADER + kernel->size + tail);

    memcpy(file, &header, HEADER);
    memcpy(file + HEADER, kernel->payload, kernel->size);
    memcpy(file + HEADER + kernel->size, kernel->packed, tail);

    return file;
}

/* No cut, growth or change of a copy passes. */
static void damage(void)
{
    enum unpacked_proof proof = below(2) ? UNPACKED_BY_DIGEST : UNPACKED_BY_BYTES;
    struct kernel *kernel = make_kernel(0, 1 + below(2000));
    size_t size, at, other;
    uint8_t *file = make_copy(kernel, proof == UNPACKED_BY_BYTES, &size);
    uint64_t word, wrong = awkward();

    CHECK(!unpacked_check(file, size, &kernel->source, proof));

    at = below(below(2) ? HEADER : size);
    file[at] ^= 1 << seed % 8;
    CHECK(unpacked_check(file, size, &kernel->source, proof));
    file[at] ^= 1 << seed % 8;

    at = 8 * below(HEADER / 8);
    memcpy(&word, file + at, 8);
    memcpy(file + at, &wrong, 8);
    CHECK(!unpacked_check(file, size, &kernel->source, proof) == (word == wrong));
    memcpy(file + at, &word, 8);

    other = below(2) ? 1 + below(size - 1) : size + 1 + below(100);
    file = realloc(file, other);
    CHECK(!strcmp(unpacked_check(file, other, &kernel->source, proof),
                  other < size ? "is cut short" : "is damaged"));
    free(file);
}

/* A guest makes a kernel with the digests of another, and starts first. */
static void collision(void)
{
    struct kernel *victim = &kernels[0], *forged = &kernels[1];
    size_t at = UNPACKED_END_SIZE + below(UNPACKED_END_SIZE);

    begin();
    make_kernel(0, LARGEST);
    unpacked_digest(&victim->source);
    memcpy(forged->packed, victim->packed, LARGEST);
    forged->packed[at] ^= 1;
    forged->source = victim->source;
    forged->source.bytes = forged->packed;

    keep(forged);
    CHECK(find(forged, NULL));
    CHECK(!find(victim, NULL) && warned("unpacked again"));
    /* Nor does the forger get the other's kernel, which is a secret. */
    keep(victim);
    CHECK(find(victim, NULL) && !find(forged, NULL));
}

static void beside(void)
{
    struct kernel *kernel;
    uint8_t *file;
    size_t size, at;

    begin();
    kernel = make_kernel(0, LARGEST);
    file = make_copy(kernel, false, &size);
    unlink("unpacked-vmlinuz");
    put_file("vmlinuz", kernel->packed, LARGEST, 100);
    CHECK(seed || !symlink("vmlinuz", "link"));
    CHECK(!find(kernel, "vmlinuz") && !*warning);

    put_file("unpacked-vmlinuz", file, size, below(2) ? 99 : 100);
    CHECK(find(kernel, "vmlinuz") && find(kernel, "link") && !find(kernel, NULL) && !*warning);

    store.packaged = "/elsewhere/";
    CHECK(!find(kernel, "vmlinuz") && !*warning);
    store.packaged = packaged;

    if ( !geteuid() )
    {
        CHECK(!chown("vmlinuz", 1, 1) && !chown("unpacked-vmlinuz", 1, 1));
        CHECK(!find(kernel, "vmlinuz") && warned("other users"));
        CHECK(!chown("vmlinuz", 0, 0) && !chown("unpacked-vmlinuz", 0, 0));
    }

    CHECK(!truncate("unpacked-vmlinuz", 1ULL << 30));
    CHECK(!find(kernel, "vmlinuz") && warned("too large"));

    CHECK(!chmod("unpacked-vmlinuz", below(2) ? 0620 : 0602));
    CHECK(!find(kernel, "vmlinuz") && warned("other users"));
    CHECK(!rename("unpacked-vmlinuz", "elsewhere") && !chmod("elsewhere", 0600));
    CHECK(!symlink("elsewhere", "unpacked-vmlinuz"));
    CHECK(!find(kernel, "vmlinuz") && warned("is a link"));
    CHECK(!unlink("unpacked-vmlinuz") && !mkfifo("unpacked-vmlinuz", 0600));
    CHECK(!find(kernel, "vmlinuz") && warned("no plain file"));
    CHECK(!unlink("unpacked-vmlinuz"));

    put_file("unpacked-vmlinuz", file, below(size), 100);
    CHECK(!find(kernel, "vmlinuz") && warned("cut short"));
    file[at = HEADER + below(size - HEADER)] ^= 1;
    put_file("unpacked-vmlinuz", file, size, 100);
    CHECK(!find(kernel, "vmlinuz") && warned("damaged"));
    file[at] ^= 1;
    put_file("unpacked-vmlinuz", file, size, 100);

    /* A later write shows wherever it is, and an older file by its ends. */
    kernel->packed[at = below(LARGEST)] ^= 1;
    kernel->source = (struct unpacked_source){ kernel->packed, LARGEST };
    put_file("vmlinuz", kernel->packed, LARGEST, at / UNPACKED_END_SIZE == 1 ? 101 : 50);
    CHECK(!find(kernel, "vmlinuz") && warned("another kernel"));

    /* The cache stands in for a copy that is of no use. */
    keep(kernel);
    CHECK(find(kernel, "vmlinuz") && warned("another kernel"));
    free(file);
}

static void rebuilding(void)
{
    struct kernel *kernel = &kernels[0];
    uint8_t *file;
    size_t size;

    begin();
    CHECK(!find(kernel, NULL));
    keep(kernel);
    CHECK(find(kernel, NULL) && !find(&kernels[1], NULL) && !*warning);

    file = make_copy(kernel, true, &size);
    if ( below(2) )
        size = below(size);
    else
        file[below(size)] ^= 1 + below(255);
    put_file(entry_of(kernel), file, size, 1);
    CHECK(!find(kernel, NULL) && warned("unpacked again") && !count_files(NULL));

    put_file(in_cache("partial"), file, size, 1);
    keep(kernel);
    CHECK(find(kernel, NULL) && count_files(NULL) == 1 && !*warning);
    free(file);
}

/* The cache holds exactly the kernels that were used last, as far as they fit. */
static void eviction(void)
{
    time_t used[8] = {};

    begin();
    store.max_entries = 1 + below(6);
    store.max_bytes = 6200 + below(20000);

    for ( time_t now = 1; now < 40; now++ )
    {
        unsigned int chosen = below(8), count = 0;
        struct kernel *kernel = &kernels[chosen];
        uint64_t bytes = 0, expected = 0;
        struct stat status;
        bool full = false;

        CHECK(find(kernel, NULL) == !!used[chosen]);
        if ( !used[chosen] )
            keep(kernel);
        /* The file system's clock is too coarse to order these steps. */
        CHECK(!stat(entry_of(kernel), &status) && status.st_mtime > now);
        set_time(entry_of(kernel), used[chosen] = now);

        for ( time_t time = now; time; time-- )
            for ( unsigned int i = 0; i < 8; i++ )
            {
                uint64_t size = HEADER + kernels[i].size + kernels[i].source.size;

                if ( used[i] != time )
                    continue;

                full |= count == store.max_entries || expected + size > store.max_bytes;
                if ( full )
                    used[i] = 0;
                count += !full;
                expected += full ? 0 : size;
            }
        CHECK(count_files(&bytes) == count && bytes == expected && !*warning);
    }
}

static void obstacles(void)
{
    struct kernel *kernel = &kernels[0], *other = &kernels[1];
    struct rlimit old, small;
    int lock;

    begin();
    keep(other);

    /* An entry that is refused evicts no other. */
    store.max_entries = 1;
    store.max_entry_bytes = HEADER;
    keep(kernel);
    CHECK(warned("too large"));
    store.max_entry_bytes = 1 << 20;

    store.keep_free = 1ULL << 62;
    keep(kernel);
    CHECK(warned("No space left") && find(other, NULL));
    store.keep_free = 0;
    store.max_entries = 8;

    /* A write past this limit would be fatal. */
    getrlimit(RLIMIT_FSIZE, &old);
    small = (struct rlimit){ below(HEADER + kernel->size + kernel->source.size), old.rlim_max };
    setrlimit(RLIMIT_FSIZE, &small);
    keep(kernel);
    setrlimit(RLIMIT_FSIZE, &old);
    CHECK(warned("ulimit -f"));

    /* Another program fills the disk during the write. */
    room = below(HEADER + kernel->size + kernel->source.size);
    keep(kernel);
    room = SIZE_MAX;
    CHECK(warned("No space left") && count_files(NULL) == 1);

    /* The last step fails, and leaves no partial file. */
    CHECK(!mkdir(entry_of(kernel), 0700));
    keep(kernel);
    CHECK(warned("cannot be cached") && count_files(NULL) == 1 && !rmdir(entry_of(kernel)));

    lock = open(cache, O_RDONLY);
    CHECK(!flock(lock, LOCK_EX));
    keep(kernel);
    CHECK(find(other, NULL) && !*warning && !close(lock));

    CHECK(!chmod(cache, 0700 | 1 << below(6)));
    keep(kernel);
    CHECK(warned("open to other users") && !find(other, NULL));
    CHECK(!chmod(cache, 0700));
    CHECK(find(other, NULL) && count_files(NULL) == 1);

    CHECK(!unlink(entry_of(other)) && !rmdir(cache) && !symlink("/dev/null", cache));
    keep(kernel);
    CHECK(!find(kernel, NULL) && !*warning);

    CHECK(!unlink(cache));
    keep(kernel);
    CHECK(find(kernel, NULL));
}

/* No reader sees half an entry, though the writers keep evicting. */
static void concurrency(void)
{
    unsigned int i, hits = 0;
    int status;

    begin();
    store.max_entries = 3;

    for ( i = 0; i < 4; i++ )
    {
        state += 1000;
        if ( fork() )
            continue;

        for ( i = 0; i < 300; i++ )
        {
            struct kernel *kernel = &kernels[below(8)];

            if ( find(kernel, NULL) )
                hits++;
            else
                keep(kernel);
            CHECK(!*warning);
        }
        _exit(hits ? 2 : 0);
    }

    while ( wait(&status) > 0 )
    {
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) != 1);
        hits += !!WEXITSTATUS(status);
    }
    CHECK(hits && count_files(NULL) <= 3);
}

/* "unpacked read KERNEL" prints the payload of the copy beside a kernel. */
static int read_beside(const char *path)
{
    int fd = open(path, O_RDONLY);
    size_t size = lseek(fd, 0, SEEK_END);
    struct unpacked_source source = { mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0), size };
    struct unpacked_copy copy;

    begin();
    if ( unpacked_find(&store, &source, path, &copy) )
        return !fwrite(copy.payload, copy.payload_size, 1, stdout);

    fputs(warning, stderr);

    return 1;
}

int main(int argc, char **argv)
{
    static const struct property properties[] = {
        { "damage", damage },
        { "collision", collision },
        { "beside", beside },
        { "rebuilding", rebuilding },
        { "eviction", eviction },
        { "obstacles", obstacles },
        { "concurrency", concurrency },
        {},
    };

    return strcmp(argv[1], "read") ? run_property(properties, argv) : read_beside(argv[2]);
}
