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

#else

#define fgkaslr_shuffled false

static inline int fgkaslr_shuffle_module(struct module *mod, struct load_info *info)
{
	return 0;
}

#endif

#endif /* _LINUX_FGKASLR_H */
