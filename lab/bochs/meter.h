// SPDX-License-Identifier: MIT
// Counts what guests do, for a benchmark. See meter.cc.

#ifndef BX_METER_H
#define BX_METER_H

// A mark is a CPUID with one of these in EAX.
#define BX_METER_START 0x4d455430
#define BX_METER_STOP  0x4d455431

enum bx_meter_flush_t { BX_FLUSH_ADDRESS, BX_FLUSH_CONTEXT, BX_FLUSH_ALL };

// Where the trace that is running began.
extern bx_address bx_meter_trace;

bool bx_meter_mark(Bit32u leaf);
void bx_meter_entry(BX_CPU_C *cpu);
void bx_meter_exit(BX_CPU_C *cpu, Bit32u reason);
void bx_meter_flush(BX_CPU_C *cpu, bx_meter_flush_t kind);

#endif
