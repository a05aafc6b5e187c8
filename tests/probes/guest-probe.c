/* SPDX-License-Identifier: MIT */
/* What the tests need to do in a guest that busybox cannot. */

#define _GNU_SOURCE
#include <elf.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "workload.h"

#define PAGE        4096
#define NOP         0x90
#define SAMPLE      64
#define STRIDE      32
#define MAX_SAMPLES 1024

static uint64_t hex(const char *text)
{
    return strtoull(text, NULL, 16);
}

static void read_kernel(void *to, uint64_t address, size_t size)
{
    static Elf64_Phdr segments[64];
    static Elf64_Ehdr header;
    static int fd;

    if ( !fd )
    {
        fd = must(open("/proc/kcore", O_RDONLY));
        must(pread(fd, &header, sizeof(header), 0));
        must(pread(fd, segments, sizeof(segments), header.e_phoff));
    }

    for ( Elf64_Phdr *s = segments; s < segments + header.e_phnum; s++ )
        if ( s->p_type == PT_LOAD && address - s->p_vaddr < s->p_memsz &&
             pread(fd, to, size, s->p_offset + address - s->p_vaddr) ==
             (ssize_t)size )
            return;

    errx(1, "/proc/kcore does not have %lx", address);
}

/* read ADDRESS SIZE: the bytes, in hex. */
static void do_read(char **argv)
{
    uint8_t bytes[PAGE];
    size_t size = hex(argv[1]) < PAGE ? hex(argv[1]) : PAGE;

    read_kernel(bytes, hex(argv[0]), size);
    for ( size_t i = 0; i < size; i++ )
        printf("%02x", bytes[i]);
}

/* scan START END SIZE: reads SIZE bytes of each page, and counts non-NOPs. */
static void do_scan(char **argv)
{
    size_t size = hex(argv[2]), total = 0, other = 0, pages = 0, n = 0;
    uint8_t bytes[PAGE];

    for ( uint64_t page = hex(argv[0]); page < hex(argv[1]); page += PAGE )
    {
        size_t before = other;

        read_kernel(bytes, page + n++ * size % PAGE, size);
        for ( size_t i = 0; i < size; i++ )
            other += bytes[i] != NOP;
        pages += other != before;
        total += size;
    }

    printf("%zu %zu %zu\n", total, other, pages);
}

/*
 * search FILE SIZE: prints the numbers of the samples that are in the first
 * SIZE bytes of RAM.  They stay complemented, lest the search find its own.
 * Every STRIDE-aligned word is looked up in a filter of the samples' words.
 */
static void do_search(char **argv)
{
    static uint8_t samples[MAX_SAMPLES][SAMPLE], found[MAX_SAMPLES];
    static uint8_t window[3 * PAGE];
    /*
     * A hash table of the word at each shift of each sample.  An entry's
     * number is 1 + sample * STRIDE + shift, and 0 ends a chain.
     */
    static uint16_t first[1 << 17], next[1 + MAX_SAMPLES * STRIDE];
    int ram = must(open("/sys/kernel/debug/probe/ram", O_RDONLY));
    size_t count = must(read(must(open(argv[0], O_RDONLY)), samples,
                             sizeof(samples))) / SAMPLE;
    uint64_t word;

#define SLOT(word) first[((word) * 0x9e3779b97f4a7c15) >> 47]

    for ( size_t s = 0; s < count; s++ )
        for ( size_t shift = 0; shift < STRIDE; shift++ )
        {
            memcpy(&word, samples[s] + shift, 8);
            next[1 + s * STRIDE + shift] = SLOT(word);
            SLOT(word) = 1 + s * STRIDE + shift;
        }

    for ( uint64_t page = 0; page <= hex(argv[1]); page += PAGE )
    {
        memmove(window + PAGE - STRIDE, window + 2 * PAGE - STRIDE,
                PAGE + STRIDE);
        must(pread(ram, window + 2 * PAGE, PAGE, page));

        for ( uint8_t *at = window + PAGE; at < window + 2 * PAGE;
              at += STRIDE )
        {
            memcpy(&word, at, 8);
            word = ~word;
            for ( size_t entry = SLOT(word); entry; entry = next[entry] )
            {
                size_t s = (entry - 1) / STRIDE, shift = (entry - 1) % STRIDE;
                size_t i = 0;

                while ( i < SAMPLE &&
                        (samples[s][i] ^ (at - shift)[i]) == 0xff )
                    i++;
                found[s] |= i == SAMPLE;
            }
        }
    }

    for ( size_t s = 0; s < count; s++ )
        if ( found[s] )
            printf("%zu\n", s);
}

static int open_event(struct perf_event_attr attr)
{
    attr.size = sizeof(attr);

    return must(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0));
}

/*
 * perf TRACEPOINT-ID: prints the tracepoint's hits in 100 calls of getppid(),
 * and how many bytes of samples perf has recorded.
 */
static void do_perf(char **argv)
{
    int sampler = open_event((struct perf_event_attr){
        .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_CPU_CLOCK,
        .sample_period = 100000,
        .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN,
    });
    struct perf_event_mmap_page *ring =
        mmap(NULL, 9 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, sampler, 0);
    int counter = open_event((struct perf_event_attr){
        .type = PERF_TYPE_TRACEPOINT, .config = atoi(argv[0]),
    });
    uint64_t hits;

    if ( ring == MAP_FAILED )
        err(1, "mmap");

    for ( int i = 0; i < 100; i++ )
        getppid();
    must(read(counter, &hits, sizeof(hits)));
    run_loop("file", 200);

    printf("%lu %llu\n", hits, ring->data_head);
}

static int call_bpf(int command, union bpf_attr attr)
{
    return must(syscall(SYS_bpf, command, &attr, sizeof(attr)));
}

static int load_program(int type, const struct bpf_insn *program, size_t size)
{
    return call_bpf(BPF_PROG_LOAD, (union bpf_attr){
        .prog_type = type, .insn_cnt = size / sizeof(*program),
        .insns = (uintptr_t)program, .license = (uintptr_t)"GPL",
    });
}

static int load_verdict(int type, int verdict)
{
    const struct bpf_insn program[] = {
        { .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = verdict },
        { .code = BPF_JMP | BPF_EXIT },
    };

    return load_program(type, program, sizeof(program));
}

static int open_filtered_kprobe(const char *id, int program)
{
    int counter = open_event((struct perf_event_attr){
        .type = PERF_TYPE_TRACEPOINT, .config = atoi(id),
    });

    must(ioctl(counter, PERF_EVENT_IOC_SET_BPF, program));

    return counter;
}

static void print_hits(int counter)
{
    uint64_t hits;

    must(ioctl(counter, PERF_EVENT_IOC_RESET, 0));
    for ( int i = 0; i < 100; i++ )
        getppid();
    must(read(counter, &hits, sizeof(hits)));

    printf("%lu\n", hits);
    fflush(stdout);
}

/*
 * bpf KPROBE-ID VERDICT SECONDS: prints the kprobe's hits in 100 calls of
 * getppid(), under a filter that returns VERDICT and stays loaded for SECONDS.
 */
static void do_bpf(char **argv)
{
    print_hits(open_filtered_kprobe(
                   argv[0], load_verdict(BPF_PROG_TYPE_KPROBE, atoi(argv[1]))));
    sleep(atoi(argv[2]));
}

/*
 * tail-call KPROBE-ID: the same under a filter that returns 0 unless it jumps
 * to another, before, while and after the kernel has patched that jump in.
 */
static void do_tail_call(char **argv)
{
    int map = call_bpf(BPF_MAP_CREATE, (union bpf_attr){
        .map_type = BPF_MAP_TYPE_PROG_ARRAY,
        .key_size = 4, .value_size = 4, .max_entries = 1,
    });
    const struct bpf_insn program[] = {
        { .code = BPF_LD | BPF_DW | BPF_IMM, .dst_reg = 2,
          .src_reg = BPF_PSEUDO_MAP_FD, .imm = map },
        {},
        { .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = 3 },
        { .code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_tail_call },
        { .code = BPF_ALU64 | BPF_MOV | BPF_K },
        { .code = BPF_JMP | BPF_EXIT },
    };
    int key = 0, callee = load_verdict(BPF_PROG_TYPE_KPROBE, 1);
    int counter = open_filtered_kprobe(
        argv[0], load_program(BPF_PROG_TYPE_KPROBE, program, sizeof(program)));
    union bpf_attr entry = { .map_fd = map, .key = (uintptr_t)&key };
    union bpf_attr update = entry;

    update.value = (uintptr_t)&callee;
    print_hits(counter);
    call_bpf(BPF_MAP_UPDATE_ELEM, update);
    print_hits(counter);
    call_bpf(BPF_MAP_DELETE_ELEM, entry);
    print_hits(counter);
}

/* socket-filter: keeps an eBPF program loaded until it is killed. */
static void do_socket_filter(char **argv)
{
    load_verdict(BPF_PROG_TYPE_SOCKET_FILTER, 0);
    pause();
}

/*
 * seccomp COUNT: loads that many filters, which make getppid() fail.  Prints
 * the TSC ticks for the first, and the fewest for any.
 */
static void do_seccomp(char **argv)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { sizeof(rules) / sizeof(*rules), rules };
    uint64_t first = 0, best = UINT64_MAX;

    for ( int i = 0; i < atoi(argv[0]); i++ )
    {
        uint64_t start = __builtin_ia32_rdtsc(), ticks;

        must(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter));
        ticks = __builtin_ia32_rdtsc() - start;
        first = first ?: ticks;
        if ( ticks < best )
            best = ticks;
    }

    if ( syscall(SYS_getppid) != -1 || errno != EDOM )
        errx(1, "the filter has not run");
    printf("%lu %lu\n", first, best);
}

/*
 * jit: prints what a function returns that it has just written.  It first reads
 * the descriptor tables' registers, which Xen emulates under integrity.
 */
static void do_jit(char **argv)
{
    /* sidt -16(%rsp); sgdt -16(%rsp); str %eax; mov $42, %eax; ret */
    static const char code[] = "\x0f\x01\x4c\x24\xf0\x0f\x01\x44\x24\xf0"
                               "\x0f\x00\xc8\xb8\x2a\0\0\0\xc3";
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if ( page == MAP_FAILED )
        err(1, "mmap");
    printf("%d", ((int (*)(void))memcpy(page, code, sizeof(code)))());
}

/* kexec: the errno of a call that loads nothing. */
static void do_kexec(char **argv)
{
    printf("%d\n", syscall(SYS_kexec_load, 0, 0, NULL, 0) ? errno : 0);
}

/* secret: keeps a page out of the direct map, and says so, until it is killed. */
static void do_secret(char **argv)
{
    int fd = must(syscall(SYS_memfd_secret, 0));
    char *page;

    must(ftruncate(fd, PAGE));
    page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if ( page == MAP_FAILED )
        err(1, "mmap");
    printf("%d\n", ++*page);
    fflush(stdout);
    pause();
}

/*
 * insmod FILE: loads a module and prints the errno.  busybox's insmod would
 * retry a failed load from its own copy of the file.
 */
static void do_insmod(char **argv)
{
    int flags = strstr(argv[0], ".xz") ? MODULE_INIT_COMPRESSED_FILE : 0;
    int fd = must(open(argv[0], O_RDONLY));

    printf("%d\n", syscall(SYS_finit_module, fd, "", flags) ? errno : 0);
}

/* fifo PID: gives that process the highest real-time priority. */
static void do_fifo(char **argv)
{
    struct sched_param highest = { sched_get_priority_max(SCHED_FIFO) };

    must(sched_setscheduler(atoi(argv[0]), SCHED_FIFO, &highest));
}

/* hog SECONDS: spins at the highest real-time priority, and calls /dev/mover. */
static void do_hog(char **argv)
{
    time_t end = time(NULL) + atoi(argv[0]);

    do_fifo((char *[]){ "0" });
    while ( time(NULL) <= end )
    {
        run_loop("ioctl", 1);
        for ( volatile int i = 0; i < 100000; i++ )
            ;
    }
}

/* loop NAME COUNT: the fewest TSC ticks that COUNT rounds took, of 5 tries. */
static void do_loop(char **argv)
{
    uint64_t best = UINT64_MAX;

    for ( int i = 0; i < 5; i++ )
    {
        uint64_t start = __builtin_ia32_rdtsc(), ticks;

        run_loop(argv[0], atoi(argv[1]));
        ticks = __builtin_ia32_rdtsc() - start;
        if ( ticks < best )
            best = ticks;
    }

    printf("%lu\n", best);
}

static uint64_t cpu_nanoseconds(void)
{
    struct timespec now;

    must(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now));

    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

/*
 * load FILE NAME: the CPU time of each of 20 rounds of loading and unloading
 * a module.  The TSC would also count the waits for RCU.
 */
static void do_load(char **argv)
{
    int fd = must(open(argv[0], O_RDONLY));

    for ( int i = 0; i < 20; i++ )
    {
        uint64_t start = cpu_nanoseconds();

        must(syscall(SYS_finit_module, fd, "", 0));
        must(syscall(SYS_delete_module, argv[1], 0));
        printf("%lu\n", cpu_nanoseconds() - start);
    }
}

/* time-read ADDRESS: the fewest TSC ticks for 512 eight-byte kernel loads. */
static void do_time_read(char **argv)
{
    uint64_t best = UINT64_MAX;
    uint8_t bytes[PAGE];

    for ( int i = 0; i < 10; i++ )
    {
        uint64_t start = __builtin_ia32_rdtsc(), ticks;

        read_kernel(bytes, hex(argv[0]), PAGE);
        ticks = __builtin_ia32_rdtsc() - start;
        if ( ticks < best )
            best = ticks;
    }

    printf("%lu\n", best);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int arguments;
        void (*run)(char **argv);
    } commands[] = {
        { "read", 2, do_read }, { "scan", 3, do_scan },
        { "search", 2, do_search }, { "perf", 1, do_perf },
        { "bpf", 3, do_bpf }, { "kexec", 0, do_kexec },
        { "loop", 2, do_loop }, { "time-read", 1, do_time_read },
        { "insmod", 1, do_insmod }, { "secret", 0, do_secret },
        { "fifo", 1, do_fifo }, { "hog", 1, do_hog }, { "load", 2, do_load },
        { "tail-call", 1, do_tail_call }, { "seccomp", 1, do_seccomp },
        { "socket-filter", 0, do_socket_filter }, { "jit", 0, do_jit },
    };

    for ( size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++ )
        if ( argc == commands[i].arguments + 2 &&
             !strcmp(argv[1], commands[i].name) )
        {
            commands[i].run(argv + 2);
            return 0;
        }

    errx(2, "unknown command, or wrong arguments");
}
