// SPDX-License-Identifier: GPL-2.0-only
/* Where the module's code and stacks are, and who still refers to them. */

#include <linux/completion.h>
#include <linux/delay.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/sizes.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "mover.h"

#define DEPTH	5
#define STAIN	0x5354414943454421

static struct task_struct *sleeper;
static unsigned long sleepers_text, sleepers_sum, sleepers_slots[2];
static DECLARE_COMPLETION(asleep);
static DECLARE_COMPLETION(woken);
static DECLARE_COMPLETION(finished);

/* Where the module's text starts, as the code that is running sees it. */
static noinline unsigned long real_text(void)
{
	unsigned long real, home;

	/* The two addresses are a few bytes apart, plus the whole pages that the code has moved. */
	asm volatile(REAL_IP_IN_RAX "lea 0(%%rip), %1" : "=a" (real), "=r" (home));
	return (unsigned long)THIS_MODULE->mem[MOD_TEXT].base + ((real - home + 16) & PAGE_MASK);
}

static __always_inline unsigned long stored_return_address(void)
{
	return READ_ONCE(((unsigned long *)__builtin_frame_address(0))[1]);
}

/*
 * Prints where the code runs, where it was loaded, the stack pointer, and the return address as it
 * is stored on the stack.
 */
void probe_where(struct seq_file *out, unsigned long unused)
{
	seq_printf(out, "%lx %lx %lx %lx", real_text(),
		   (unsigned long)THIS_MODULE->mem[MOD_TEXT].base, current_stack_pointer,
		   stored_return_address());
}

/* Prints the frame behind an address, and whether it can be written and executed. */
void probe_mapping(struct seq_file *out, unsigned long address)
{
	unsigned int level;
	pte_t *pte = lookup_address(address, &level), value = pte ? READ_ONCE(*pte) : __pte(0);

	if (pte_present(value))
		seq_printf(out, "%lx %d %d", pte_pfn(value), !!pte_write(value), pte_exec(value));
}

/* Prints @count addresses of the module's code, with a move between each and the next. */
void probe_sample(struct seq_file *out, unsigned long count)
{
	for (unsigned long last = 0, now; count && !fatal_signal_pending(current); last = now) {
		now = real_text();
		if (now != last) {
			seq_printf(out, "%lx\n", now);
			count--;
		}
		usleep_range(400, 450);
	}
}

/* Prints a word of the code as read where it is running, and a word as read where it was loaded. */
void probe_leak(struct seq_file *out, unsigned long unused)
{
	unsigned long real, home = _THIS_IP_;

	while (get_kernel_nofault(real, (unsigned long *)(real_ip() & -8)))
		;
	seq_printf(out, "%lx %lx", real, READ_ONCE(*(unsigned long *)(home & -8)));
}

static noinline unsigned long sleep_deep_inside(unsigned long depth)
{
	unsigned long sum;

	if (!depth) {
		sleepers_text = real_text();
		sleepers_slots[0] = stored_return_address();
		complete(&asleep);
		wait_for_completion(&woken);
		sleepers_slots[1] = stored_return_address();
		return 0;
	}

	sum = sleep_deep_inside(depth - 1);
	OPTIMIZER_HIDE_VAR(sum);
	return sum + depth;
}

static int sleep_then_report(void *unused)
{
	sleepers_sum = sleep_deep_inside(DEPTH);
	kthread_complete_and_exit(&finished, 0);
}

void probe_sleep(struct seq_file *out, unsigned long unused)
{
	sleeper = kthread_run(sleep_then_report, NULL, "sleeper");
	if (IS_ERR(sleeper))
		return;

	wait_for_completion(&asleep);
	while (task_is_running(sleeper) || sleeper->on_cpu)
		msleep(20);
	seq_printf(out, "%lx %x", sleepers_text, sleeper->pid);
}

static unsigned int count_code_addresses(const unsigned long *word, const unsigned long *end)
{
	unsigned int count = 0;

	for (; word < end; word++)
		count += *word - sleepers_text < THIS_MODULE->mem[MOD_TEXT].size;
	return count;
}

/* Prints how many words of the sleeper's stacks point into the code in which it fell asleep. */
void probe_scan(struct seq_file *out, unsigned long unused)
{
	unsigned long *sp = (unsigned long *)sleeper->thread.sp, *own = sleeper->stack;
	unsigned int count = count_code_addresses(sp, PTR_ALIGN(sp, THREAD_SIZE));

	if (PTR_ALIGN_DOWN(sp, THREAD_SIZE) != own)
		count += count_code_addresses(own, own + THREAD_SIZE / sizeof(*own));
	seq_printf(out, "%x", count);
}

/* Wakes the sleeper. Prints its sum, and a stored return address before and after its sleep. */
void probe_wake(struct seq_file *out, unsigned long unused)
{
	complete(&woken);
	wait_for_completion(&finished);
	seq_printf(out, "%lx %lx %lx", sleepers_sum, sleepers_slots[0], sleepers_slots[1]);
}

static int end_inside(void *unused)
{
	kthread_complete_and_exit(&finished, 0);
}

/* Starts @count threads that end without returning from the module. */
void probe_die(struct seq_file *out, unsigned long count)
{
	while (count-- && !IS_ERR(kthread_run(end_inside, NULL, "mortal"))) {
		wait_for_completion(&finished);
		usleep_range(2000, 2100);
	}
}

static noinline unsigned long fibonacci(unsigned long n)
{
	unsigned long before;

	if (n < 2)
		return n;

	before = fibonacci(n - 1);
	OPTIMIZER_HIDE_VAR(before);
	return before + fibonacci(n - 2);
}

/* Computes without leaving the module, until the code has been in @wanted places, or for 2 min. */
void probe_spin(struct seq_file *out, unsigned long wanted)
{
	unsigned long end = jiffies + 120 * HZ, rested = jiffies, last = 0, places = 0, wrong = 0;

	while (places < wanted && time_before(jiffies, end)) {
		unsigned long now = real_text();

		wrong += fibonacci(15) != 610;
		places += now != last;
		last = now;

		/* Without an occasional rest, RCU would report a stall on a busy machine. */
		if (time_after(jiffies, rested + 5 * HZ)) {
			cond_resched();
			rested = jiffies;
		}
	}

	seq_printf(out, "%lx %lx", places, wrong);
}

/* Spins with interrupts off. Prints the address of the code before and after. */
void probe_hold(struct seq_file *out, unsigned long milliseconds)
{
	unsigned long before, after;

	local_irq_disable();
	before = real_text();
	for (u64 end = rdtsc() + milliseconds * tsc_khz; rdtsc() < end;)
		cpu_relax();
	after = real_text();
	local_irq_enable();

	seq_printf(out, "%lx %lx", before, after);
}

/*
 * Spends nearly all of its time in brief calls, until the code has been in @wanted places, or for
 * 2 min. Prints the number of places, and of wrong results.
 */
void probe_brief(struct seq_file *out, unsigned long wanted)
{
	unsigned long end = jiffies + 120 * HZ, last = 0, places = 0, wrong = 0;
	static DEFINE_SPINLOCK(lock);
	u8 *buffer = vmalloc(SZ_64K);

	for (u8 fill = 0; buffer && places < wanted && time_before(jiffies, end); fill++) {
		unsigned long now = real_text();

		memset(buffer, fill, SZ_64K);
		scoped_guard(spinlock, &lock)
			wrong += !!memchr_inv(buffer, fill, SZ_64K);
		places += now != last;
		last = now;
		cond_resched();
	}

	vfree(buffer);
	seq_printf(out, "%lx %lx", places, wrong);
}

static unsigned long places_seen;

static void count_places(struct timer_list *timer)
{
	static unsigned long last;
	unsigned long now = real_text();

	WRITE_ONCE(places_seen, places_seen + (now != last));
	last = now;
	mod_timer(timer, jiffies + 1);
}

/*
 * Repeats one brief call that reads 64 MiB, until a timer has seen the code in four places during
 * that call. Prints whether it has in time. The call reads byte by byte, because a fast machine
 * would otherwise finish it before the timer has run four times.
 */
void probe_long(struct seq_file *out, unsigned long milliseconds)
{
	unsigned long end = jiffies + msecs_to_jiffies(milliseconds), seen = 0;
	const unsigned long count = SZ_64M / PAGE_SIZE, wanted = 4;
	struct page **pages = kvmalloc_array(count, sizeof(*pages), GFP_KERNEL);
	struct timer_list timer;
	void *zeroes;

	for (unsigned long i = 0; pages && i < count; i++)
		pages[i] = ZERO_PAGE(0);
	zeroes = pages ? vmap(pages, count, VM_MAP, PAGE_KERNEL_RO) : NULL;

	timer_setup_on_stack(&timer, count_places, 0);
	mod_timer(&timer, jiffies);
	while (zeroes && seen < wanted && time_before(jiffies, end)) {
		unsigned long before = READ_ONCE(places_seen);

		seen = memchr(zeroes, 1, SZ_64M) ? 0 : READ_ONCE(places_seen) - before;
		cond_resched();
	}

	timer_shutdown_sync(&timer);
	vunmap(zeroes);
	kvfree(pages);
	seq_printf(out, "%x", seen >= wanted);
}

/* Keeps reading the code at one address without yielding. Prints whether it went away in time. */
void probe_stale(struct seq_file *out, unsigned long milliseconds)
{
	unsigned long end = jiffies + msecs_to_jiffies(milliseconds), home = _THIS_IP_, word;
	const unsigned long *text = THIS_MODULE->mem[MOD_TEXT].base;
	unsigned long index = (home - (unsigned long)text) / sizeof(*text);
	unsigned long *old = (unsigned long *)real_text() + index;
	bool gone = false;

	while (!gone && time_before(jiffies, end))
		gone = get_kernel_nofault(word, old) || word != text[index];
	seq_printf(out, "%x", gone);
}

/* Keeps the module in use, and prints the longest time in microseconds for which it stayed put. */
void probe_stay(struct seq_file *out, unsigned long milliseconds)
{
	ktime_t start = ktime_get(), arrived = start, now = start, longest = 0;

	for (unsigned long last = real_text(); ktime_ms_delta(now, start) < milliseconds;) {
		unsigned long text = real_text();

		now = ktime_get();
		longest = max(longest, now - arrived);
		if (text != last)
			arrived = now;
		last = text;
		cond_resched();
	}

	seq_printf(out, "%llx", ktime_to_us(longest));
}

/* Makes the kernel fault in a brief call, which ends this task. */
void probe_oops(struct seq_file *out, unsigned long address)
{
	seq_printf(out, "%zx", strlen((const char *)address));
}

/* Prints how many marks an earlier call has left on the unused stack, and leaves new ones. */
void probe_stain(struct seq_file *out, unsigned long unused)
{
	/* The lowest word of a task's stack is its canary. */
	unsigned long *word = (unsigned long *)ALIGN_DOWN(current_stack_pointer, THREAD_SIZE) + 1;
	unsigned int count = 0;

	for (; (unsigned long)word < current_stack_pointer - 1024; word++)
		count += xchg(word, STAIN) == STAIN;
	seq_printf(out, "%x", count);
}
