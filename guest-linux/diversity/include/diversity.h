/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _LINUX_DIVERSITY_H
#define _LINUX_DIVERSITY_H

#include <linux/types.h>

struct module;

#define DIVERSIFIED	(IS_ENABLED(CONFIG_XENVEIL_DIVERSITY_NOPS) ||		\
			 IS_ENABLED(CONFIG_XENVEIL_DIVERSITY_REGISTERS) ||	\
			 IS_ENABLED(CONFIG_XENVEIL_DIVERSITY_LIFT))

#ifdef CONFIG_XENVEIL_DIVERSITY
bool diversity_in_force(void);

/* Refuses undiversified modules from now on, and returns whether all code so far is diversified. */
bool diversity_require(void);
int diversity_check_module(const struct module *mod, bool diversified);
#else
static inline bool diversity_in_force(void)
{
	return false;
}

static inline bool diversity_require(void)
{
	return false;
}

static inline int diversity_check_module(const struct module *mod, bool diversified)
{
	return 0;
}
#endif

#endif /* _LINUX_DIVERSITY_H */
