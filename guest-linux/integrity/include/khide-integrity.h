/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Integrity, with which Xen runs only hidden code in the kernel and keeps its
 * constants: the hooks that the kernel calls. Without the layer they do nothing.
 */

#ifndef _LINUX_KHIDE_INTEGRITY_H
#define _LINUX_KHIDE_INTEGRITY_H

#include <linux/types.h>

struct bpf_binary_header;
struct bpf_prog;
struct load_info;
struct module;

#ifdef CONFIG_XENVEIL_INTEGRITY

/* Xen will enforce integrity from this guest's seal on. Set early, and never changes. */
extern bool khide_integrity;

void khide_detect_integrity(void);

/* Call this when init code is gone and the constants are final. */
void khide_seal_integrity(void);

/* Hides whole pages into which the kernel will generate code. khide_execmem_free() undoes it. */
int khide_hide_generated(void *start, size_t size);

/* The same for BPF, which any user can load, and which must leave room for modules. */
int khide_hide_jit(void *start, size_t size);

bool khide_is_generated(const void *addr);

/*
 * Writes @bytes, or INT3s if that is NULL. No CPU sees half of a write of up to 8 bytes.
 * Returns false, and does nothing, unless @addr is in hidden generated code.
 */
bool khide_write_generated(void *addr, const void *bytes, size_t size);

/* A JIT image holds its size and its exception table, which need a readable place. */
int khide_add_image(const struct bpf_binary_header *image, u32 size);
int khide_copy_extable(struct bpf_prog *prog, const struct bpf_binary_header *image,
		       const struct bpf_binary_header *draft);
u32 khide_remove_image(const struct bpf_binary_header *image);

void khide_layout_constants(struct module *mod, struct load_info *info);
void khide_protect_after_init(struct module *mod);

#else

#define khide_integrity false

static inline void khide_detect_integrity(void) {}
static inline void khide_seal_integrity(void) {}
static inline int khide_hide_generated(void *start, size_t size) { return 0; }
static inline int khide_hide_jit(void *start, size_t size) { return 0; }
static inline bool khide_is_generated(const void *addr) { return false; }
static inline bool khide_write_generated(void *addr, const void *bytes, size_t size)
{
	return false;
}

static inline int khide_add_image(const struct bpf_binary_header *image, u32 size) { return 0; }
static inline int khide_copy_extable(struct bpf_prog *prog, const struct bpf_binary_header *image,
				     const struct bpf_binary_header *draft)
{
	return 0;
}

static inline u32 khide_remove_image(const struct bpf_binary_header *image) { return 0; }
static inline void khide_layout_constants(struct module *mod, struct load_info *info) {}
static inline void khide_protect_after_init(struct module *mod) {}

#endif

#endif /* _LINUX_KHIDE_INTEGRITY_H */
