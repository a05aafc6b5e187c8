/* SPDX-License-Identifier: GPL-2.0-only */
/* KHide, execute-only code under Xen: the hooks that the kernel calls. */

#ifndef _LINUX_KHIDE_H
#define _LINUX_KHIDE_H

#include <linux/types.h>

struct file;

#ifdef CONFIG_XENVEIL_KHIDE

/* Xen expects this guest to hide its code. Set early, and never changes. */
extern bool khide_enabled;

void khide_detect(void);

/* Is the code at @addr hidden now? The answer cannot change while text_mutex is held. */
bool khide_hides(const void *addr);

/* Returns whether KHide is enabled, and if so logs that it rules out @feature. */
bool khide_refuses(const char *feature);

/* Queues a patch for Xen to apply. Returns false, and does nothing, if @addr is not hidden. */
bool khide_poke_queue(void *addr, const void *insn);
void khide_poke_finish(void);

void khide_execmem_changed(void);
void khide_execmem_free(void *ptr);

bool khide_erases_from_boot(void);

/* init_on_free came on late, so a free page need not hold zeroes. */
extern bool khide_free_pages_unerased;

/* These drop a file that holds code from the page cache. */
void khide_evict_file(struct file *file);
void khide_file_closing(struct file *file);

#else

#define khide_enabled false
#define khide_free_pages_unerased false

static inline void khide_detect(void) {}
static inline bool khide_hides(const void *addr) { return false; }
static inline bool khide_refuses(const char *feature) { return false; }
static inline bool khide_poke_queue(void *addr, const void *insn) { return false; }
static inline void khide_poke_finish(void) {}
static inline void khide_execmem_changed(void) {}
static inline void khide_execmem_free(void *ptr) {}
static inline bool khide_erases_from_boot(void) { return false; }
static inline void khide_evict_file(struct file *file) {}
static inline void khide_file_closing(struct file *file) {}

#endif

#endif /* _LINUX_KHIDE_H */
