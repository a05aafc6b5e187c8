/* SPDX-License-Identifier: GPL-2.0-only */
/* The longest NOPs in bytes, for both the plugin and asm_nops.py, which reads this file. */

#ifndef NOP_SIZES_H
#define NOP_SIZES_H

/*
 * A NOP of up to this size follows each address that an attacker may learn: the
 * start of a function, and a return address.
 */
#define MAX_SHIFT 7

/* The NOPs at other places are shorter. Each mode has its own limit. */
#define MAX_TUNED_NOP 4
#define MAX_FLAT_NOP 3

#endif /* NOP_SIZES_H */
