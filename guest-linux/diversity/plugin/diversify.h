/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef DIVERSIFY_H
#define DIVERSIFY_H

/* GCC's headers work only in this order. */
#include "gcc-plugin.h"
#include "backend.h"
#include "target.h"
#include "rtl.h"
#include "tree.h"
#include "memmodel.h"
#include "emit-rtl.h"

#define KEY_SIZE 32

/* The random numbers for one transformation of one function. */
struct stream {
	unsigned char key[KEY_SIZE];
	unsigned int counter;
	unsigned char block[KEY_SIZE];
	unsigned int left;
};

/* These return NULL on success, or else the reason why there is no seed. */
const char *read_seed(const char *path);
const char *draw_seed(void);

void start_stream(struct stream *stream, const char *purpose);
unsigned int draw_below(struct stream *stream, unsigned int limit);

/* How often an instruction runs in one call of its function, as GCC guesses. */
enum heat { COLD, WARM, HOT };

enum heat heat_of(rtx_insn *insn);
bool is_instruction(rtx_insn *insn);
bool is_asm(rtx_insn *insn);
bool is_gap(rtx_insn *insn);
bool starts_cold_part(rtx_insn *insn);
rtx_insn *next_code(rtx_insn *insn);

void shuffle_registers(void);
void lift_calls(bool all);
void insert_tuned_nops(void);
void insert_flat_nops(unsigned int percent);

#endif /* DIVERSIFY_H */
