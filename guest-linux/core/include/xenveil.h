/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _LINUX_XENVEIL_H
#define _LINUX_XENVEIL_H

#include <linux/types.h>

/* Does xenveil.require= name @layer? Only init code may ask. */
bool xenveil_requires(const char *layer);

/* A layer calls this when its state has changed, so that xenstore is updated. */
#ifdef CONFIG_XEN
void xenveil_report(void);
#else
static inline void xenveil_report(void) {}
#endif

#endif /* _LINUX_XENVEIL_H */
