/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the compiler plugin, the stubs and the link step agree on.
 * linker/constants.py reads this file, so each value must be a plain literal.
 */

#ifndef ADELIE_MARKS_H
#define ADELIE_MARKS_H

/*
 * A mark tells the link step what only the compiler knows about an instruction.
 * Each is a row in this section, whose prefix makes modpost ignore it: 64 bits
 * for the instruction's address, 32 for the kind of mark, and 32 for the number
 * of words of arguments that are passed on the stack.
 */
#define ADELIE_MARKS_SECTION		".comment.adelie"

#define ADELIE_MARK_FUNCTION		1	/* encrypts the return address */
#define ADELIE_MARK_RETURN		2	/* decrypts the return address */
#define ADELIE_MARK_CALL		3	/* a call with arguments on the stack */
#define ADELIE_MARK_TAIL_CALL		4
#define ADELIE_MARK_INDIRECT_BRANCH	5	/* one that uses no retpoline */

/* These sections hold the moving halves of the stubs, and pointers to paravirtual ones. */
#define ADELIE_STUBS_SECTION		".text..stubs"
#define ADELIE_PARAVIRT_SECTION		".rodata..paravirt"

#endif /* ADELIE_MARKS_H */
