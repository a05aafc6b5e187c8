/* SPDX-License-Identifier: MIT */
/*
 * Work for drivers, with a mark before and after each round. The emulator
 * counts between the marks, so that neither the start of a process nor the
 * lab's talk with the guest is counted.
 */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define CHECK(ok) do { if ( !(ok) ) err(1, "%s", #ok); } while ( 0 )

/* Bochs knows a mark by the CPUID, and qemu-meter.c by the MOV. */
#define MARK(leaf) \
    asm volatile ( "mov $" #leaf ", %%eax; cpuid" \
                   ::: "rax", "rbx", "rcx", "rdx", "memory" )
#define START() MARK(0x4d455430)
#define STOP()  MARK(0x4d455431)

#define PAGE        4096
#define DISK_PIECE  (128 << 10)
#define NET_PIECE   (64 << 10)
#define PORT        2
/* No driver knows this ioctl, so each refuses it in a few instructions. */
#define NO_IOCTL    _IO(0xee, 0xee)
/* The kernel takes this long to finish what the process's start has left. */
#define SETTLE_US   200000

static char *buffer;

/*
 * A request costs a tenth less if its pages happen to be neighbours in memory.
 * This buffer is one page over and over, so that none ever are.
 */
static void map_buffer(void)
{
    int fd = memfd_create("buffer", 0), both = PROT_READ | PROT_WRITE;

    CHECK(!ftruncate(fd, PAGE));
    buffer = mmap(NULL, DISK_PIECE, both, MAP_SHARED, fd, 0);
    for ( char *page = buffer; page < buffer + DISK_PIECE; page += PAGE )
        CHECK(mmap(page, PAGE, both, MAP_SHARED | MAP_FIXED, fd, 0) == page);
    memset(buffer, 1, DISK_PIECE);
}

/* Left to itself, TCP widens its window until a ring overflows. */
static int fixed_socket(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0), size = 2 * NET_PIECE, on = 1;

    CHECK(!setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size)));
    CHECK(!setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size)));
    CHECK(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));

    return fd;
}

/* Whether a wake-up preempts an ordinary process depends on its history. */
static void run_until_blocked(void)
{
    CHECK(!sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }));
}

static void read_disk(int fd, long bytes)
{
    for ( long at = 0; at < bytes; at += DISK_PIECE )
        CHECK(pread(fd, buffer, DISK_PIECE, at) == DISK_PIECE);
}

/* read PATH BYTES ROUNDS */
static void do_read(char **argv)
{
    int fd = open(argv[0], O_RDONLY | O_DIRECT);

    CHECK(fd >= 0);
    for ( int round = atoi(argv[2]); round--; )
    {
        START();
        read_disk(fd, atol(argv[1]));
        STOP();
    }
}

/* store PATH cached|direct BYTES ROUNDS: writes half, and reads it back. */
static void do_store(char **argv)
{
    int direct = strcmp(argv[1], "direct") ? 0 : O_DIRECT;
    long half = atol(argv[2]) / 2;

    for ( int round = atoi(argv[3]); round--; )
    {
        int fd = open(argv[0], O_RDWR | O_CREAT | O_TRUNC | direct, 0600);

        CHECK(fd >= 0);
        sync();
        START();
        for ( long at = 0; at < half; at += DISK_PIECE )
            CHECK(write(fd, buffer, DISK_PIECE) == DISK_PIECE);
        CHECK(!fsync(fd));
        CHECK(!posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
        read_disk(fd, half);
        STOP();
        close(fd);
    }
}

/* sink: in the background, takes rounds of data and answers each with a byte. */
static void do_sink(char **argv)
{
    struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = htons(PORT) };
    int listener = fixed_socket(), fd;

    CHECK(!bind(listener, (struct sockaddr *)&any, sizeof(any)));
    CHECK(!listen(listener, 1) && !daemon(0, 0));
    for ( ; (fd = accept(listener, NULL, NULL)) >= 0; close(fd) )
        for ( long left; recv(fd, &left, sizeof(left), MSG_WAITALL) > 0; )
        {
            for ( ssize_t got; left; left -= got )
                CHECK((got = read(fd, buffer, NET_PIECE)) > 0);
            CHECK(write(fd, buffer, 1) == 1);
        }
}

/* send ADDRESS BYTES ROUNDS */
static void do_send(char **argv)
{
    struct sockaddr_in sink = { .sin_family = AF_INET, .sin_port = htons(PORT) };
    int fd = fixed_socket();
    long bytes = atol(argv[1]);

    CHECK(inet_aton(argv[0], &sink.sin_addr));
    CHECK(!connect(fd, (struct sockaddr *)&sink, sizeof(sink)));
    for ( int round = atoi(argv[2]); round--; )
    {
        START();
        CHECK(send(fd, &bytes, sizeof(bytes), MSG_MORE) == sizeof(bytes));
        for ( long at = 0; at < bytes; at += NET_PIECE )
            CHECK(write(fd, buffer, NET_PIECE) == NET_PIECE);
        CHECK(read(fd, buffer, 1) == 1);
        STOP();
    }
}

static void snapshot(char **files)
{
    for ( ; *files; files++ )
    {
        int fd = open(*files, O_RDONLY);

        CHECK(fd >= 0);
        for ( ssize_t got; (got = read(fd, buffer, PAGE)) > 0; )
            CHECK(write(STDOUT_FILENO, buffer, got) == got);
        close(fd);
    }
    dprintf(STDOUT_FILENO, "end of snapshot\n");
}

static void use(const char *action, int fd)
{
    if ( !strcmp(action, "read") )
        CHECK(pread(fd, buffer, PAGE, 0) == PAGE);
    else if ( !strcmp(action, "call") )
        CHECK(ioctl(fd, NO_IOCTL) < 0);
}

/*
 * pace read|call|rest DEVICE STEPS MICROSECONDS [FILE]...: one round, which
 * uses the device after each step, between two snapshots of the files. Even
 * a guest that is to rest has called the driver shortly before.
 */
static void do_pace(char **argv)
{
    int direct = strcmp(argv[0], "read") ? 0 : O_DIRECT;
    int fd = open(argv[1], O_RDONLY | direct);
    long step = atol(argv[3]) * 1000;
    struct timespec next;

    CHECK(fd >= 0);
    use("call", fd);
    usleep(SETTLE_US);
    use(argv[0], fd);
    snapshot(argv + 4);
    clock_gettime(CLOCK_MONOTONIC, &next);
    START();
    for ( int left = atoi(argv[2]); left--; )
    {
        next.tv_sec += (next.tv_nsec + step) / 1000000000;
        next.tv_nsec = (next.tv_nsec + step) % 1000000000;
        CHECK(!clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL));
        use(argv[0], fd);
    }
    STOP();
    snapshot(argv + 4);
}

static void do_start(char **argv)
{
    START();
}

static void do_stop(char **argv)
{
    STOP();
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int arguments;
        void (*run)(char **argv);
    } commands[] = {
        { "read", 3, do_read }, { "store", 4, do_store },
        { "sink", 0, do_sink }, { "send", 3, do_send }, { "pace", 4, do_pace },
        { "start", 0, do_start }, { "stop", 0, do_stop },
    };

    map_buffer();
    run_until_blocked();
    for ( size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++ )
        if ( argc >= commands[i].arguments + 2 &&
             !strcmp(argv[1], commands[i].name) )
        {
            commands[i].run(argv + 2);
            return 0;
        }

    errx(2, "unknown command, or too few arguments");
}
