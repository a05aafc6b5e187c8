// SPDX-License-Identifier: GPL-2.0-only
/* The variables that all layers of the runtime share. private.h describes them. */

#include <linux/export.h>

#include "private.h"

DEFINE_RT_MUTEX(adelie_lock);

struct adelie_module *adelie_modules[MAX_MODULES];
unsigned int adelie_modules_end = 1;

DEFINE_PER_CPU(unsigned int, adelie_pins);
DEFINE_PER_CPU(struct adelie_detached, adelie_detached);

/*
 * Every module gets stubs that use this variable and the functions of entry.S,
 * whatever its licence. So, like the retpolines, these exports are not GPL-only.
 */
DEFINE_PER_CPU(unsigned long, adelie_running);
EXPORT_PER_CPU_SYMBOL(adelie_running);
