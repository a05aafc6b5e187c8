/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _LINUX_XENVEIL_H
#define _LINUX_XENVEIL_H

/* A layer has changed its state. */
#ifdef CONFIG_XEN
void xenveil_report(void);
#else
static inline void xenveil_report(void) {}
#endif

#endif /* _LINUX_XENVEIL_H */
