/* SPDX-License-Identifier: MIT */
/*
 * cycles none|retpoline|safe-ret y|n: patches the code in calls/ as the kernel would
 * for that mitigation, and prints the cycles of a brief call out of the module,
 * of one that may sleep, and of a call into it.
 */

#define _GNU_SOURCE
#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "calls/calls.h"

#define ROUNDS 2000
#define TRIES  2000
#define THUNK_SIZE 32

extern uint8_t __executable_start[], etext[], __start_moving[], __stop_moving[];
extern uint8_t adelie_enter[], thunks[], safe_return[], return_gate[], gates[];
extern int32_t __start_return_sites[], __stop_return_sites[];
extern int32_t __start_retpoline_sites[], __stop_retpoline_sites[];

asm(".text; .balign 32; thunks:\n"
    ".irp reg, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n"
    ".balign 32; .globl __x86_indirect_thunk_\\reg; __x86_indirect_thunk_\\reg:\n"
    "call 1f; int3; 1: mov %\\reg, (%rsp); ret; int3\n"
    ".endr\n"
    ".balign 64; .globl __x86_return_thunk; __x86_return_thunk: ret; int3\n"
    ".balign 64; 1: lea 8(%rsp), %rsp; ret; int3\n"
    ".balign 16; safe_return: call 1b; ud2\n"
    ".balign 64; return_gate: jmp safe_return\n"
    ".balign 64; gates: .skip 256, 0xcc\n");

static void write_jump(uint8_t *at, const void *target)
{
    int32_t distance = (const uint8_t *)target - (at + 5);

    *at = 0xe9;
    memcpy(at + 1, &distance, sizeof(distance));
}

static int32_t read_word(const uint8_t *at)
{
    int32_t word;

    memcpy(&word, at, sizeof(word));
    return word;
}

static bool moves(const uint8_t *site, bool moving)
{
    return moving && site >= __start_moving && site < __stop_moving;
}

/* The site is a call or a jump with a prefix, and leads to a register's thunk. */
static void make_indirect(uint8_t *site)
{
    bool prefixed = *site == 0x2e, call = site[prefixed] == 0xe8;
    uint8_t *end = site + prefixed + 5;
    unsigned int reg = (end + read_word(end - 4) - thunks) / THUNK_SIZE;

    if ( reg >= 8 )
        *site++ = 0x41;
    *site++ = 0xff;
    *site++ = (call ? 0xd0 : 0xe0) | reg % 8;
    memcpy(site, "\x0f\x1f\x00", end - site);
}

/* The jump follows a load of its destination, into %r11 for a brief call. */
static void make_direct(uint8_t *site)
{
    static uint8_t *gate = gates;

    write_jump(gate, (void *)(intptr_t)read_word(site - 4));
    write_jump(site[-5] == 0xc3 ? site - 7 : site, gate);
    gate += 8;
}

static void patch(const char *mitigation, bool moving)
{
    bool none = !strcmp(mitigation, "none"), near = !strcmp(mitigation, "safe-ret");
    /* A process's addresses are positive, so a pool has to end at 0 instead. */
    uint8_t *test = memmem(adelie_enter, 128, "\x48\x85\xc0", 3);

    if ( mprotect(__executable_start, etext - __executable_start,
                  PROT_READ | PROT_WRITE | PROT_EXEC) )
        err(1, "mprotect");

    test = test ? test + 3 + (test[3] == 0x0f) : NULL;
    if ( !test || (*test & 15) != 9 )
        errx(1, "adelie_enter() no longer tests its pool with JNS");
    *test ^= 9 ^ 4;

    for ( int32_t *row = __start_return_sites; row < __stop_return_sites; row++ )
    {
        uint8_t *site = (uint8_t *)row + *row;

        if ( near )
            write_jump(site, moves(site, moving) ? return_gate : safe_return);
        else
            memcpy(site, "\xc3\xcc", 2);
    }

    for ( int32_t *row = __start_retpoline_sites; row < __stop_retpoline_sites; row++ )
    {
        uint8_t *site = (uint8_t *)row + *row;

        if ( none )
            make_indirect(site);
        else if ( near && moves(site, moving) )
            make_direct(site);
    }
}

/* Each multiplication waits for the one before, and takes three cycles. */
static void three_cycles_a_call(unsigned long rounds)
{
    unsigned long product = rounds;

    while ( rounds-- )
        asm volatile ( ".rept %c1; imul %0, %0; .endr"
                       : "+r" (product) : "i" (CALLS_IN_A_ROUND) );
}

static double fewest_ticks(void (*run)(unsigned long rounds))
{
    uint64_t best = UINT64_MAX;

    for ( int i = 0; i < TRIES; i++ )
    {
        uint64_t start = __builtin_ia32_rdtsc(), ticks;

        run(ROUNDS);
        ticks = __builtin_ia32_rdtsc() - start;
        if ( ticks < best )
            best = ticks;
    }

    return best;
}

int main(int argc, char **argv)
{
    void (*const runs[])(unsigned long) = { calls.brief, calls.sleeper, call_into_module };

    if ( argc != 3 )
        errx(2, "name a mitigation, and then y or n for whether the module moves");

    patch(argv[1], *argv[2] == 'y');
    set_up_kernel(__builtin_frame_address(0));
    for ( size_t i = 0; i < sizeof(runs) / sizeof(*runs); i++ )
        printf("%.2f\n", 3 * fewest_ticks(runs[i]) / fewest_ticks(three_cycles_a_call));

    return 0;
}
