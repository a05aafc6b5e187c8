/* SPDX-License-Identifier: MIT */
/*
 * entry-probe START SIZE: as an ordinary user, jumps to, samples, steps into and
 * reads each byte of a range of the kernel's, and prints what comes back.
 *
 * Each line is a way of trying, how often it ended like this, and all the words
 * of the signal or of perf's sample.  T stands for the address that was tried,
 * so a kernel that says nothing of itself leaves one line for each way.
 *
 * It builds for 32 bits too.  Such a program reaches the range through the
 * 64-bit code segment, and gets its signals in the 32-bit format.
 */

#define _GNU_SOURCE
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

#define PAGE         4096
#define NOBODY       65534
#define MAX_OUTCOMES 32
/* The instruction pointer, and all general registers but the stack's. */
#define PERF_REGS    0xff017f

#ifdef __x86_64__
#define ENTER_64_BITS ""
#define LEAVE_64_BITS ""
#else
#define ENTER_64_BITS "ljmp $0x33, $1f; .code64; 1:"
#define LEAVE_64_BITS ".code32"
#endif

/* No register may differ from one try to the next, but for the address. */
#define WAY(name, instructions)                                              \
    void name(void);                                                         \
    asm(".pushsection .text; " #name ":" ENTER_64_BITS                       \
        ".irp r, bx, cx, dx, si, di, bp, 8, 9, 10, 11, 12, 13, 14, 15;"      \
        "xor %r\\r, %r\\r; .endr;"                                           \
        "lea flags(%rip), %rsp; mov target(%rip), %rax;"                     \
        instructions ";" LEAVE_64_BITS "; .popsection")

/* The flags are popped: first without the trap flag, and then with it. */
const uint64_t flags[] = { 0x202, 0x302 };
uint64_t target;

/*
 * Holds a copy of the target's address, under a watchpoint.  The watchpoint
 * traps after the instruction that reads the copy, so perf takes its sample at
 * the target.  QEMU gets that right only for a far return.  The lower half is
 * not watched, as it keeps changing.
 */
volatile uint32_t watched[4] __attribute__((aligned(PAGE))) = { [2] = 0x33 };

WAY(jump, "popfq; lea watched(%rip), %rsp; lretq");
WAY(step, "popfq; popfq; jmp *%rax");
WAY(load, "popfq; mov (%rax), %bl; ud2");

static struct outcome {
    const char *way;
    unsigned int size, count;
    uint64_t words[64];
} outcomes[MAX_OUTCOMES], seen;

static struct perf_event_mmap_page *ring;
static sigjmp_buf resume;

/* A signal frame for 32 bits has only the lower half of the target. */
static void note(uint64_t word)
{
    if ( seen.size == sizeof(seen.words) / sizeof(word) )
        errx(1, "more comes back than was asked for");
    seen.words[seen.size++] =
        word == target || word == (unsigned long)target ? UINT64_MAX : word;
}

static void count_outcome(const char *way)
{
    struct outcome *at = outcomes;

    while ( at->way && (at->way != way || at->size != seen.size ||
                        memcmp(at->words, seen.words, seen.size * 8)) )
        if ( ++at == outcomes + MAX_OUTCOMES )
            errx(1, "what comes back keeps changing");

    seen.way = way;
    seen.count = at->count + 1;
    *at = seen;
    seen.size = 0;
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    const mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;

    note(number);
    note(info->si_code);
    note((unsigned long)info->si_addr);
    for ( int i = 0; i < NGREG; i++ )
        note((unsigned long)saved->gregs[i]);
    siglongjmp(resume, 1);
}

static void catch_signals(void)
{
    static char stack[16 * PAGE];
    struct sigaction action = {
        .sa_sigaction = on_signal,
        .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER,
    };

    must(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) },
                     NULL));
    must(sigaction(SIGSEGV, &action, NULL));
    must(sigaction(SIGTRAP, &action, NULL));
}

static void sample_jumps(void)
{
    struct perf_event_attr attr = {
        .size = sizeof(attr), .sample_period = 1,
        .exclude_kernel = 1, .exclude_callchain_kernel = 1,
        .type = PERF_TYPE_BREAKPOINT, .bp_type = HW_BREAKPOINT_RW,
        .bp_addr = (unsigned long)&watched[1], .bp_len = sizeof(watched[1]),
        .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN |
                       PERF_SAMPLE_REGS_USER,
        .sample_regs_user = PERF_REGS,
    };

    ring = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED,
                must(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0)), 0);
    if ( ring == MAP_FAILED )
        err(1, "mmap");
}

static void count_sample(void)
{
    static uint64_t tail;

    for ( ; tail < *(volatile __u64 *)&ring->data_head; tail += 8 )
        note(((volatile uint64_t *)ring)[(PAGE + tail % PAGE) / 8]);
    if ( seen.size )
        count_outcome("sample");
}

/* Every try collects samples, since on QEMU a step can produce one too. */
static void try(const char *name, void (*way)(void))
{
    if ( !sigsetjmp(resume, 0) )
        way();
    count_outcome(name);
    count_sample();
}

int main(int argc, char **argv)
{
    uint64_t start, size;

    if ( argc != 3 )
        errx(2, "give a start and a size, in hex");
    start = strtoull(argv[1], NULL, 16);
    size = strtoull(argv[2], NULL, 16);

    must(setgid(NOBODY));
    must(setuid(NOBODY));
    catch_signals();
    watched[1] = start >> 32;
    sample_jumps();

    for ( target = start; target - start < size; target++ )
    {
        watched[0] = target;
        try("jump", jump);
        try("step", step);
        try("load", load);
    }

    for ( struct outcome *at = outcomes;
          at < outcomes + MAX_OUTCOMES && at->way; at++ )
    {
        printf("%s %u", at->way, at->count);
        for ( unsigned int i = 0; i < at->size; i++ )
            printf(at->words[i] == UINT64_MAX ? " T" : " %llx",
                   (unsigned long long)at->words[i]);
        printf("\n");
    }

    return 0;
}
