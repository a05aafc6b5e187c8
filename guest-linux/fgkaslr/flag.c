// SPDX-License-Identifier: GPL-2.0-only

#include <linux/cache.h>
#include <linux/fgkaslr.h>

/* The loader sets this when it shuffles the kernel. The plan tells it the position. */
bool fgkaslr_shuffled __ro_after_init;
