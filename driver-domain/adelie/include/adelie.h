/* SPDX-License-Identifier: GPL-2.0-only */
/* Adelie, modules that keep moving: the hooks that the kernel calls. */

#ifndef _LINUX_ADELIE_H
#define _LINUX_ADELIE_H

#include <linux/percpu.h>
#include <linux/types.h>

struct load_info;
struct module;
struct pt_regs;
struct seq_buf;
struct stack_info;
struct task_struct;
struct unwind_state;
struct vm_struct;

/* What adelie_park() has done with the code that an interrupt or exception found running. */
enum adelie_trap {
	ADELIE_NONE,
	ADELIE_PINNED,		/* it is in a stub or a brief call; preemption is off */
	ADELIE_PARKED,		/* the saved registers now show its home address */
	ADELIE_PARKED_AT_EDGE,	/* the same, and its return address was encrypted */
};

#define STACK_TYPE_ADELIE	(STACK_TYPE_EXCEPTION_LAST + 1)

#ifdef CONFIG_XENVEIL_ADELIE

#include <asm/adelie-abi.h>
#include <asm/asm.h>
#include <asm/page_types.h>
#include <asm/ptrace.h>

/*
 * This is nonzero while the CPU depends on a generation. In a module's code, and in a
 * brief call out of it, it is the token of that generation.
 */
DECLARE_PER_CPU(unsigned long, adelie_running);

/* The label in adelie_enter() at which it has set adelie_running. */
void adelie_entered(void);

enum adelie_trap __adelie_park(struct pt_regs *regs);
void __adelie_resume(struct pt_regs *regs, enum adelie_trap trap);

/*
 * Call adelie_park() and adelie_resume() with interrupts off. Between the two, a
 * parked module may move any number of times.
 */
static __always_inline enum adelie_trap adelie_park(struct pt_regs *regs)
{
	if (likely(!this_cpu_read(adelie_running) &&
		   (regs->ip < (unsigned long)adelie_enter ||
		    regs->ip >= (unsigned long)adelie_entered)))
		return ADELIE_NONE;

	return __adelie_park(regs);
}

static __always_inline void adelie_resume(struct pt_regs *regs, enum adelie_trap trap)
{
	if (unlikely(trap))
		__adelie_resume(regs, trap);
}

bool __adelie_page_fault(struct pt_regs *regs, enum adelie_trap trap, unsigned long address);

/*
 * Returns true if the fault was a fetch from the generation that this CPU was running
 * when the module moved. The code then goes on in the new generation.
 */
static __always_inline bool adelie_page_fault(struct pt_regs *regs, enum adelie_trap trap,
					      unsigned long address)
{
	return unlikely(trap) && __adelie_page_fault(regs, trap, address);
}

/* Is the CPU in a module, or in a brief call out of one? It must not switch tasks then. */
static __always_inline bool adelie_holds_generation(void)
{
	return this_cpu_read(adelie_running);
}

/* Call this before an oops ends the current task. */
void adelie_abandon_call(void);

/* irqentry_state_t has a field for the result of adelie_park() only in a kernel with Adelie. */
#define adelie_park_into(state, regs)	((state).adelie = adelie_park(regs))
#define adelie_trap_of(state)		((state).adelie)

/*
 * Returns how far the running instruction at @ip is from its home. It is for traps
 * that keep interrupts off, and so need not park the module.
 */
unsigned long adelie_shift_at(unsigned long ip);

/* Returns the home of an address in any generation, and any other address unchanged. */
unsigned long adelie_home_of(unsigned long address);
bool adelie_moves(unsigned long home);

/*
 * Turns state->ip into a home address. The caller has read it from state->regs, or
 * else from the stack.
 */
void adelie_unwind(struct unwind_state *state);

/* The lowest address of the random stack that @address would be on, or NULL. */
void *adelie_stack_of(const void *address);
bool adelie_stack_info(unsigned long *stack, struct stack_info *info);
void adelie_release_stack(struct task_struct *dead);

/* Returns the random stack that this task is on if @object is on it too, or else NULL. */
static inline void *adelie_stack_for(const void *object)
{
	if (likely(((unsigned long)object ^ current_stack_pointer) >= THREAD_SIZE))
		return NULL;

	return adelie_stack_of(object);
}

/*
 * Returns @sp, unless that is on a random stack and @object is not. Then it returns
 * the stack pointer at which the task left its own stack.
 */
void *adelie_stack_pointer_for(const void *object, void *sp);

/* Reads a word of a stack. Returns false if it is on a random stack that is no longer mapped. */
bool adelie_read_stack(const unsigned long *word, unsigned long *value);

int adelie_layout_module(struct module *mod, struct load_info *info);
int adelie_add_module(struct module *mod, const struct load_info *info, const char *why_fixed);

/*
 * Stops moving the module, and waits for RCU's readers. The module can still be
 * called until adelie_remove_module().
 */
void adelie_settle_module(struct module *mod);
void adelie_remove_module(struct module *mod);

/* mm/vmalloc.c: frees an area that is in no TLB, and so needs no flush. */
void free_flushed_vm_area(struct vm_struct *area);

/* Ends a rest, as a call into a module does. It can be called in any context. */
void adelie_note_use(void);

bool adelie_in_force(void);

/* Refuses modules that cannot move from now on, and returns whether the layer is in force. */
bool adelie_require(void);

/* Adds a line for each module from *next on, for as long as they fit. */
void adelie_describe(struct seq_buf *text, unsigned int *next);

#else

#define adelie_park_into(state, regs)	((void)(state), (void)(regs))
#define adelie_trap_of(state)		((void)(state), ADELIE_NONE)

static __always_inline enum adelie_trap adelie_park(struct pt_regs *regs) { return ADELIE_NONE; }
static __always_inline void adelie_resume(struct pt_regs *regs, enum adelie_trap trap) {}
static __always_inline bool adelie_page_fault(struct pt_regs *regs, enum adelie_trap trap,
					      unsigned long address) { return false; }
static __always_inline bool adelie_holds_generation(void) { return false; }
static inline void adelie_abandon_call(void) {}
static __always_inline unsigned long adelie_shift_at(unsigned long ip) { return 0; }
static inline unsigned long adelie_home_of(unsigned long address) { return address; }
static inline bool adelie_moves(unsigned long home) { return false; }
static inline void adelie_unwind(struct unwind_state *state) {}
static inline void *adelie_stack_of(const void *address) { return NULL; }
static inline bool adelie_stack_info(unsigned long *stack, struct stack_info *info)
{
	return false;
}

static inline bool adelie_read_stack(const unsigned long *word, unsigned long *value)
{
	*value = READ_ONCE_NOCHECK(*word);
	return true;
}

static inline void adelie_release_stack(struct task_struct *dead) {}
static inline void *adelie_stack_for(const void *object) { return NULL; }
static inline void *adelie_stack_pointer_for(const void *object, void *sp) { return sp; }
static inline int adelie_layout_module(struct module *mod, struct load_info *info) { return 0; }
static inline int adelie_add_module(struct module *mod, const struct load_info *info,
				    const char *why_fixed) { return 0; }
static inline void adelie_settle_module(struct module *mod) {}
static inline void adelie_remove_module(struct module *mod) {}
static inline void adelie_note_use(void) {}
static inline bool adelie_in_force(void) { return false; }
static inline bool adelie_require(void) { return false; }
static inline void adelie_describe(struct seq_buf *text, unsigned int *next) {}

#endif

#endif /* _LINUX_ADELIE_H */
