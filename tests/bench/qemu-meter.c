/* SPDX-License-Identifier: MIT */
/*
 * A plugin for QEMU that counts between the marks of marked-work.c, as
 * lab/bochs/meter.cc does for Bochs. All CPUs must share one thread.
 * It appends a line for each CPU to the file that its argument log= names.
 */

#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Debian 12 does not ship qemu-plugin.h. This is what we use of version 1. */
typedef void callback_t(unsigned int cpu, void *data);
enum { NO_REGISTERS = 0, INLINE_ADD = 0, ANY_ACCESS = 3 };
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *, callback_t *, int, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(void *, callback_t *, int, void *);
void qemu_plugin_register_vcpu_insn_exec_inline(void *, int, void *, uint64_t);
void qemu_plugin_register_vcpu_mem_cb(
    void *, void (*)(unsigned int, uint32_t, uint64_t, void *), int, int, void *);
size_t qemu_plugin_tb_n_insns(const void *);
uint64_t qemu_plugin_tb_vaddr(const void *);
void *qemu_plugin_tb_get_insn(const void *, size_t);
const void *qemu_plugin_insn_data(const void *);
size_t qemu_plugin_insn_size(const void *);
void *qemu_plugin_get_hwaddr(uint32_t, uint64_t);
bool qemu_plugin_hwaddr_is_io(const void *);
const char *qemu_plugin_hwaddr_device_name(const void *);
int qemu_plugin_version = 1;

#define MAX_CPUS 8
#define IS_XEN(address) ((address) >> 32 == 0xffff82d0)
#define IS(bytes) (size == sizeof(bytes) - 1 && !memcmp(code, bytes, size))

enum { ALL, GUEST, EXITS, HALTS, INVLPG, CR3_WRITES, CR4_WRITES, COUNTERS };

static uint64_t counts[MAX_CPUS][COUNTERS];
static bool in_guest[MAX_CPUS];
/* The instructions that are not yet in counts[], and the CPU that ran them. */
static uint64_t unbooked;
static unsigned int running, last_cpu;
static FILE *log_file;

static void book(void)
{
    counts[running][ALL] += unbooked;
    counts[running][GUEST] += in_guest[running] ? unbooked : 0;
    unbooked = 0;
}

static void on_block(unsigned int cpu, void *is_xen)
{
    if ( cpu == running && !(is_xen && in_guest[cpu]) )
        return;

    book();
    running = cpu;
    if ( cpu > last_cpu )
        last_cpu = cpu;
    if ( is_xen && in_guest[cpu] )
    {
        in_guest[cpu] = false;
        counts[cpu][EXITS]++;
    }
}

static void on_vmrun(unsigned int cpu, void *unused)
{
    book();
    in_guest[cpu] = true;
}

static void on_event(unsigned int cpu, void *counter)
{
    counts[cpu][(uintptr_t)counter] += in_guest[cpu];
}

/* Without INVPCID, Linux empties the TLB by writing CR4 twice. */
static void on_mark(unsigned int cpu, void *is_stop)
{
    book();
    for ( cpu = 0; is_stop && cpu <= last_cpu; cpu++ )
    {
        const uint64_t *c = counts[cpu];

        fprintf(log_file,
                "cpu=%u instructions=%lu guest_instructions=%lu exits=%lu "
                "halts=%lu address_flushes=%lu context_flushes=%lu "
                "whole_flushes=%lu\n", cpu, c[ALL], c[GUEST], c[EXITS],
                c[HALTS], c[INVLPG], c[CR3_WRITES], c[CR4_WRITES] / 2);
    }
    fflush(log_file);
    memset(counts, 0, sizeof(counts));
}

static bool sleeps(int tasks, const char *thread)
{
    char path[300], text[128] = "", *name_end;
    int fd;

    snprintf(path, sizeof(path), "%s/stat", thread);
    if ( (fd = openat(tasks, path, O_RDONLY)) < 0 )
        return true;
    name_end = read(fd, text, sizeof(text) - 1) > 0 ? strrchr(text, ')') : NULL;
    close(fd);

    return !name_end || name_end[2] == 'S';
}

static bool other_threads_sleep(void)
{
    DIR *tasks = opendir("/proc/self/task");
    bool all = true;

    if ( !tasks )
        err(1, "/proc/self/task");
    for ( struct dirent *each; all && (each = readdir(tasks)); )
        if ( each->d_name[0] != '.' && atoi(each->d_name) != gettid() )
            all = sleeps(dirfd(tasks), each->d_name);
    closedir(tasks);

    return all;
}

/*
 * Other threads do a disk's work, in real time. Left to race with the CPU,
 * they would decide whether the guest sleeps for a request, and for how long.
 * One look is not enough, since a thread may wake one that was seen asleep.
 */
static void wait_for_disks(void)
{
    while ( !other_threads_sleep() || !other_threads_sleep() )
        usleep(20);
}

/* The clock skips idle time, and would run away from a disk at work. */
static void on_halt(unsigned int cpu, void *unused)
{
    counts[cpu][HALTS] += in_guest[cpu];
    if ( !in_guest[cpu] )
        wait_for_disks();
}

static void on_store(unsigned int cpu, uint32_t access, uint64_t address,
                     void *unused)
{
    void *target = qemu_plugin_get_hwaddr(access, address);
    const char *region;

    if ( !target || !qemu_plugin_hwaddr_is_io(target) )
        return;

    /* These are the regions with NVMe's and xHCI's doorbells. */
    region = qemu_plugin_hwaddr_device_name(target);
    if ( !strcmp(region, "nvme") || !strcmp(region, "doorbell") )
        wait_for_disks();
}

static void call(void *insn, callback_t *callback, uintptr_t data)
{
    qemu_plugin_register_vcpu_insn_exec_cb(insn, callback, NO_REGISTERS,
                                           (void *)data);
}

static void instrument(void *insn)
{
    const uint8_t *code = qemu_plugin_insn_data(insn);
    size_t size = qemu_plugin_insn_size(insn);
    bool wide = false;
    int reg;

    qemu_plugin_register_vcpu_insn_exec_inline(insn, INLINE_ADD, &unbooked, 1);

    /* A REX prefix. */
    if ( size > 1 && (code[0] & 0xf0) == 0x40 )
    {
        wide = *code++ & 8;
        size--;
    }
    reg = size > 2 ? code[2] >> 3 & 7 : -1;

    if ( IS("\xb8" "0TEM") || IS("\xb8" "1TEM") )
        call(insn, on_mark, code[1] == '1');
    else if ( IS("\x0f\x01\xd8") )
        call(insn, on_vmrun, 0);
    else if ( IS("\xf4") )
        call(insn, on_halt, 0);
    else if ( reg == 7 && code[0] == 0x0f && code[1] == 0x01 && code[2] < 0xc0 )
        call(insn, on_event, INVLPG);
    else if ( (reg == 3 || reg == 4) && code[0] == 0x0f && code[1] == 0x22 )
        call(insn, on_event, reg == 3 ? CR3_WRITES : CR4_WRITES);
    /* writel() is a 32-bit MOV to memory. */
    else if ( size > 1 && code[0] == 0x89 && !wide )
        qemu_plugin_register_vcpu_mem_cb(insn, on_store, NO_REGISTERS,
                                         ANY_ACCESS, NULL);
}

static void on_translation(uint64_t id, void *block)
{
    uintptr_t is_xen = IS_XEN(qemu_plugin_tb_vaddr(block));

    qemu_plugin_register_vcpu_tb_exec_cb(block, on_block, NO_REGISTERS,
                                         (void *)is_xen);
    for ( size_t i = 0; i < qemu_plugin_tb_n_insns(block); i++ )
        instrument(qemu_plugin_tb_get_insn(block, i));
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
    if ( argc == 1 && !strncmp(argv[0], "log=", 4) )
        log_file = fopen(argv[0] + 4, "a");
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);

    return log_file ? 0 : -1;
}
