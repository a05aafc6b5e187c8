/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Reading the tables that locate code, which KHide encrypts with a key that only
 * hidden code holds. Every accessor also reads a table that is still plain, and
 * works in any context.
 *
 * A table that stays in place is encrypted by position: see khide_read() and
 * khide_view(). An address that is copied around or allocated singly carries all
 * that is needed to decrypt it: see khide_address().
 */

#ifndef _LINUX_KHIDE_TABLES_H
#define _LINUX_KHIDE_TABLES_H

#include <linux/cleanup.h>
#include <linux/compiler.h>
#include <linux/preempt.h>
#include <linux/string.h>
#include <linux/types.h>

struct load_info;
struct module;

#ifdef CONFIG_XENVEIL_KHIDE

#define KHIDE_BLOCK		16
#define KHIDE_MAX_VIEW		256

/* A decrypted stretch of one table. It saves the cost of loading the key for each row. */
struct khide_window {
	unsigned long start, end;
	u64 nonce;
	size_t used;
	u8 bytes[KHIDE_MAX_VIEW + KHIDE_BLOCK];
};

/* Tables below this address are plain. It drops to the modules, and at the seal to the kernel. */
extern unsigned long khide_tables_from;

u64 __khide_read(const void *field, size_t size);
void __khide_move_window(struct khide_window *window, const void *field, size_t size, size_t ahead);
unsigned long __khide_address(unsigned long word) __attribute_const__;
unsigned long __khide_next_address(struct khide_window *window, unsigned long word);

static __always_inline bool khide_hides_table(const void *field)
{
	return (unsigned long)field >= READ_ONCE(khide_tables_from);
}

/*
 * Returns an integer field of a table. The test follows the plain read, so a
 * reader that is preempted across the seal cannot take ciphertext for the value.
 */
#define khide_read(field) ({						\
	__auto_type __field = &(field);					\
	__auto_type __value = READ_ONCE(*__field);			\
									\
	if (khide_hides_table(__field))					\
		__value = __khide_read(__field, sizeof(__value));	\
	__value;							\
})

static __always_inline void khide_close_window(struct khide_window *window)
{
	if (window->used)
		memzero_explicit(window->bytes, window->used);
}

/*
 * Opens a window until the end of the scope. Preemption is off meanwhile, so the
 * seal cannot encrypt a table under a pointer that khide_view() has returned.
 */
#define DEFINE_KHIDE_WINDOW(name)						\
	guard(preempt_notrace)();						\
	struct khide_window name __uninitialized __cleanup(khide_close_window);	\
	name.start = name.end = name.nonce = name.used = 0

static __always_inline const void *__khide_view(struct khide_window *window, const void *field,
						size_t size, size_t ahead)
{
	if ((unsigned long)field < window->start || (unsigned long)field + size > window->end)
		__khide_move_window(window, field, size, ahead);

	return window->bytes + ((unsigned long)field - window->start);
}

/*
 * Returns the plain form of @size bytes at @field, which lasts until the next call.
 * If it has to decrypt, it does @ahead bytes at once, up to KHIDE_MAX_VIEW.
 */
static __always_inline const void *khide_view(struct khide_window *window, const void *field,
					      size_t size, size_t ahead)
{
	return khide_hides_table(field) ? __khide_view(window, field, size, ahead) : field;
}

/* No canonical address starts with the bits 10. */
static __always_inline bool khide_is_hidden_address(unsigned long word)
{
	return word >> 62 == 2;
}

/* Returns the address that @word stands for, which may be plain. */
static __always_inline unsigned long khide_address(unsigned long word)
{
	return khide_is_hidden_address(word) ? __khide_address(word) : word;
}

/* The same, but faster along the words that one khide_hide_addresses() has hidden. */
static __always_inline unsigned long khide_next_address(struct khide_window *window,
							unsigned long word)
{
	return khide_is_hidden_address(word) ? __khide_next_address(window, word) : word;
}

/* Hides @count words, @stride bytes apart. Others may read them meanwhile. */
void khide_hide_addresses(void *first, size_t count, size_t stride);

/*
 * If the table is hidden, makes the first @size bytes of each row plain. A second
 * call hides them again. Nobody else may read the table in between.
 */
void khide_flip_rows(void *rows, size_t count, size_t stride, size_t size);

#define khide_jump_code(entry)		khide_target((entry)->code)
#define khide_jump_target(entry)	khide_target((entry)->target)

/* Once kallsyms is hidden its names are sorted, and this finds that of a symbol. */
unsigned int khide_name_offset(unsigned long symbol);

void khide_layout_module(struct module *mod);
void khide_hide_module_tables(struct module *mod, const struct load_info *info);

#else

struct khide_window {};

#define khide_read(field)	(field)
#define khide_jump_code		jump_entry_code
#define khide_jump_target	jump_entry_target
#define KHIDE_MAX_VIEW		0
#define DEFINE_KHIDE_WINDOW(name)	struct khide_window name __maybe_unused

static inline bool khide_hides_table(const void *field) { return false; }
static inline u64 __khide_read(const void *field, size_t size) { return 0; }
static inline unsigned long khide_address(unsigned long word) { return word; }
static inline unsigned int khide_name_offset(unsigned long symbol) { return 0; }
static inline void khide_hide_addresses(void *first, size_t count, size_t stride) {}
static inline void khide_flip_rows(void *rows, size_t count, size_t stride, size_t size) {}
static inline void khide_layout_module(struct module *mod) {}
static inline void khide_hide_module_tables(struct module *mod, const struct load_info *info) {}

static inline const void *khide_view(struct khide_window *window, const void *field, size_t size,
				     size_t ahead)
{
	return field;
}

static inline unsigned long khide_next_address(struct khide_window *window, unsigned long word)
{
	return word;
}

#endif

/* Returns what to store in place of @address. */
static inline unsigned long khide_hidden(unsigned long address)
{
	khide_hide_addresses(&address, 1, 0);
	return address;
}

/* Returns where a field points that holds an offset from itself. */
#define khide_target(field)	((unsigned long)&(field) + khide_read(field))

/* Hides ftrace's records of a module, or of the kernel if @mod is NULL. */
#ifdef CONFIG_DYNAMIC_FTRACE
void ftrace_hide_records(struct module *mod);
#else
static inline void ftrace_hide_records(struct module *mod) {}
#endif

#endif /* _LINUX_KHIDE_TABLES_H */
