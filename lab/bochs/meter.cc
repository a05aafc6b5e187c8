// SPDX-License-Identifier: MIT
// Counts what guests do between two marks, and appends a line for each CPU to
// meter.log. If meter.samples exists, the only CPU is also sampled. Neither
// file is ever created here, and without the first a mark is a plain CPUID.

#include <map>
#include <unistd.h>

#include "bochs.h"
#include "cpu.h"
#include "meter.h"
#include "pc_system.h"

#define SAMPLE_TICKS 499
#define PAGE_MASK    BX_CONST64(0xfffffffffffff000)
// These are Linux's: its image lies between the first two, and its modules between the last two.
#define IMAGE_START  BX_CONST64(0xffffffff80000000)
#define MODULE_START BX_CONST64(0xffffffffc0000000)
#define MODULE_END   BX_CONST64(0xffffffffff000000)

struct counts_t {
  Bit64u started_at, entered_at, guest, exits, halts, flushes[3], host_flushes;
  bool invalidated;
};

struct vcpu_t {
  // The vCPUs count from 1, in the order in which they first ran.
  unsigned number;
  Bit16u vpid;
  std::map<bx_phy_address, bx_address> homes;
};

bx_address bx_meter_trace;

static counts_t counts[256];
static std::map<Bit64u, vcpu_t> vcpus;
static FILE *samples;

static FILE *append_to(const char *name)
{
  return access(name, W_OK) ? NULL : fopen(name, "a");
}

// A module that moves runs in a second mapping of its frames. This finds the first.
static bx_address home_of(BX_CPU_C *cpu, vcpu_t &vcpu, bx_address rip)
{
  bx_phy_address frame, other;

  if (!cpu->dbg_xlate_linear2phy(rip & PAGE_MASK, &frame))
    return rip;
  if (!vcpu.homes.count(frame)) {
    vcpu.homes[frame] = 0;
    for (bx_address page = MODULE_START; page < MODULE_END; page += 4096)
      if (cpu->dbg_xlate_linear2phy(page, &other))
        vcpu.homes[other] = page;
  }
  return vcpu.homes[frame] ? vcpu.homes[frame] | (rip & ~PAGE_MASK) : rip;
}

static void sample(void *)
{
  BX_CPU_C *cpu = BX_CPU(0);
  bx_address rip = bx_meter_trace;
  unsigned number = 0;

  if (cpu->activity_state != BX_CPU_C::BX_ACTIVITY_STATE_ACTIVE)
    return;
  if (cpu->in_vmx_guest) {
    vcpu_t &vcpu = vcpus[cpu->vmcsptr];

    number = vcpu.number;
    if ((Bit64s) rip < 0 && rip < IMAGE_START)
      rip = home_of(cpu, vcpu, rip);
  }
  fprintf(samples, "%u " FMT_LL "x\n", number, rip);
}

static void set_sampling(bool on)
{
  static int timer = -1;

  if (samples) {
    bx_pc_system.deactivate_timer(timer);
    fclose(samples);
  }
  samples = on ? append_to("meter.samples") : NULL;
  if (!samples)
    return;
  if (timer < 0)
    timer = bx_pc_system.register_timer_ticks(&timer, sample, SAMPLE_TICKS, true, false, "meter");
  bx_pc_system.activate_timer_ticks(timer, SAMPLE_TICKS, true);
}

bool bx_meter_mark(Bit32u leaf)
{
  FILE *log = append_to("meter.log");

  if (!log)
    return false;
  for (unsigned n = 0; n < BX_SMP_PROCESSORS; n++) {
    counts_t &c = counts[n];
    Bit64u now = BX_CPU(n)->get_icount();

    if (BX_CPU(n)->in_vmx_guest)
      c.guest += now - c.entered_at;
    if (leaf == BX_METER_STOP)
      fprintf(log, "cpu=%u instructions=" FMT_LL "u guest_instructions=" FMT_LL "u exits=" FMT_LL "u"
              " halts=" FMT_LL "u address_flushes=" FMT_LL "u context_flushes=" FMT_LL "u"
              " whole_flushes=" FMT_LL "u xen_flushes=" FMT_LL "u\n",
              n, now - c.started_at, c.guest, c.exits, c.halts, c.flushes[BX_FLUSH_ADDRESS],
              c.flushes[BX_FLUSH_CONTEXT], c.flushes[BX_FLUSH_ALL], c.host_flushes);
    c = counts_t();
    c.started_at = c.entered_at = now;
  }
  fclose(log);
  set_sampling(leaf == BX_METER_START);
  return true;
}

// Xen empties a vCPU's TLB by giving it a new VPID, or with INVEPT or INVVPID.
void bx_meter_entry(BX_CPU_C *cpu)
{
  counts_t &c = counts[cpu->which_cpu()];
  vcpu_t &vcpu = vcpus[cpu->vmcsptr];
  Bit16u vpid = cpu->vmcs.vmexec_ctrls2.VPID_ENABLE() ? cpu->vmcs.vpid : 0;

  if (!vcpu.number)
    vcpu.number = vcpus.size();
  c.host_flushes += c.invalidated || !vpid || vpid != vcpu.vpid;
  c.invalidated = false;
  c.entered_at = cpu->get_icount();
  vcpu.vpid = vpid;
}

void bx_meter_exit(BX_CPU_C *cpu, Bit32u reason)
{
  counts_t &c = counts[cpu->which_cpu()];

  if (!cpu->in_vmx_guest)
    return;
  c.guest += cpu->get_icount() - c.entered_at;
  c.exits++;
  c.halts += reason == VMX_VMEXIT_HLT;
}

// Outside a guest, only INVEPT and INVVPID come here with BX_FLUSH_ALL.
void bx_meter_flush(BX_CPU_C *cpu, bx_meter_flush_t kind)
{
  counts_t &c = counts[cpu->which_cpu()];

  if (cpu->in_vmx_guest)
    c.flushes[kind]++;
  else if (kind == BX_FLUSH_ALL)
    c.invalidated = true;
}
