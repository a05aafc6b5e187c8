// SPDX-License-Identifier: GPL-2.0-only

#include <linux/cache.h>
#include <linux/fgkaslr.h>

/* The plan tells the loader where this is. */
bool fgkaslr_shuffled __ro_after_init;
