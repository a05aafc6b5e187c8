/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _LINUX_FGKASLR_H
#define _LINUX_FGKASLR_H

#include <linux/types.h>

struct load_info;
struct module;

#ifdef CONFIG_XENVEIL_FGKASLR

/* The loader has given the kernel's functions a new order. */
extern bool fgkaslr_shuffled;

int fgkaslr_shuffle_module(struct module *mod, struct load_info *info);

/*
 * Builds the list that fgkaslr_symbol() reads, unless it exists. @get writes the
 * type and then the name of the symbol that is at @rank in the order of names.
 * It is called under a lock, and for one rank after the other.
 */
int fgkaslr_copy_symbols(unsigned int count, void (*get)(unsigned int rank, char *text));
const char *fgkaslr_symbol(unsigned int rank);

#else

#define fgkaslr_shuffled false

static inline int fgkaslr_shuffle_module(struct module *mod, struct load_info *info)
{
	return 0;
}

static inline int fgkaslr_copy_symbols(unsigned int count,
				       void (*get)(unsigned int rank, char *text))
{
	return 0;
}

static inline const char *fgkaslr_symbol(unsigned int rank)
{
	return NULL;
}

#endif

#endif /* _LINUX_FGKASLR_H */
