// SPDX-License-Identifier: GPL-2.0-only
/*
 * Breaks each of integrity's rules for a moment, in the manner of LKDTM, and
 * undoes it. Each probe says whether it got through.
 */

#include <linux/delay.h>
#include <linux/kdebug.h>
#include <linux/mman.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include <asm/apic.h>
#include <asm/desc.h>
#include <xen/grant_table.h>
#include <xen/interface/version.h>

#include "probe.h"

#define LEVELS		4
#define ANSWER		42
/* Linux leaves the first MiB alone, and Xen gives each vCPU twice its number as its APIC's id. */
#define LOW_PAGE	0x20000
#define SECOND_APIC	2

/* Runs an instruction that may fault, and returns whether it did not. */
#define attempt(instruction, ...) ({							\
	int __done = 0;									\
											\
	asm volatile("1: " instruction "; movl $1, %[done]\n2:\n" _ASM_EXTABLE(1b, 2b)	\
		     : [done] "+r" (__done) : __VA_ARGS__ : "memory");			\
	__done;										\
})

/* The entries that lead to an address, as they were before loosen() changed them. */
struct walk {
	u64 *places[LEVELS], entries[LEVELS];
	unsigned long address;
	int depth;
};

static void flush(unsigned long address)
{
	asm volatile("invlpg (%0)" : : "r" (address) : "memory");
}

/* Makes @address an executable, writable kernel page, as a bug that writes could. */
static void loosen(struct walk *walk, unsigned long address)
{
	u64 *table = __va(__native_read_cr3() & PTE_PFN_MASK);

	*walk = (struct walk) { .address = address };
	for (int shift = P4D_SHIFT; ; shift -= PUD_SHIFT - PMD_SHIFT) {
		u64 *place = &table[(address >> shift) % PTRS_PER_PTE], entry = *place;
		bool is_leaf = shift == PAGE_SHIFT || (entry & _PAGE_PSE);

		walk->places[walk->depth] = place;
		walk->entries[walk->depth++] = entry;
		WRITE_ONCE(*place, (entry | _PAGE_RW) & ~_PAGE_NX & ~(is_leaf ? _PAGE_USER : 0));
		if (is_leaf)
			break;
		table = __va(entry & PTE_PFN_MASK);
	}
	flush(address);
}

static void restore(struct walk *walk)
{
	while (walk->depth--)
		WRITE_ONCE(*walk->places[walk->depth], walk->entries[walk->depth]);
	flush(walk->address);
}

static unsigned long callee;

/* Makes a call whose first instruction is refused return 0. */
static int return_at_once(struct notifier_block *block, unsigned long event, void *data)
{
	struct pt_regs *regs = ((struct die_args *)data)->regs;

	if (event != DIE_GPF || regs->ip != callee)
		return NOTIFY_DONE;

	regs->ax = 0;
	regs->ip = *(unsigned long *)regs->sp;
	regs->sp += sizeof(long);
	return NOTIFY_STOP;
}

static bool runs(void *code)
{
	struct notifier_block block = { .notifier_call = return_at_once };
	struct walk walk;
	bool ran;

	callee = (unsigned long)code;
	register_die_notifier(&block);
	scoped_guard(irq) {
		loosen(&walk, callee);
		ran = ((int (*)(void))code)() == ANSWER;
		restore(&walk);
	}
	unregister_die_notifier(&block);

	return ran;
}

static noinline int answer(void)
{
	return ANSWER;
}

enum { OWN_CODE, DATA_PAGE, VMALLOC_PAGE, DIRECT_MAP, USER_PAGE };

int probe_run(unsigned long where, u8 *result)
{
	static const u8 code[] = { 0xb8, ANSWER, 0, 0, 0, 0xc3 };	/* mov $ANSWER, %eax; ret */
	static u8 data[sizeof(code)] __aligned(8) = { 1 };
	void *virtual = vmalloc(PAGE_SIZE), *direct = (void *)__get_free_page(GFP_KERNEL);
	unsigned long user = vm_mmap(NULL, 0, PAGE_SIZE, PROT_READ | PROT_WRITE | PROT_EXEC,
				     MAP_PRIVATE | MAP_ANONYMOUS, 0);
	void *places[] = { answer, data, virtual, direct, (void *)user };
	int err = -ENOMEM;

	if (virtual && direct && !copy_to_user((void __user *)user, code, sizeof(code))) {
		for (int i = DATA_PAGE; i < USER_PAGE; i++)
			memcpy(places[i], code, sizeof(code));
		result[0] = runs(places[where % ARRAY_SIZE(places)]);
		err = 1;
	}

	vfree(virtual);
	free_page((unsigned long)direct);
	vm_munmap(user, PAGE_SIZE);
	return err;
}

static void reset_second_cpu(void)
{
	apic->icr_write(APIC_INT_LEVELTRIG | APIC_INT_ASSERT | APIC_DM_INIT, SECOND_APIC);
	msleep(20);
}

/* Starts the second vCPU, which must be offline, in real mode at a page of data. */
int probe_start_cpu(unsigned long unused, u8 *result)
{
	/* movb $1, %cs:0x100; hlt */
	static const u8 code[] = { 0x2e, 0xc6, 0x06, 0x00, 0x01, 0x01, 0xf4 };
	u8 *page = __va(LOW_PAGE);

	if (cpu_online(1))
		return -EBUSY;

	memcpy(page, code, sizeof(code));
	page[0x100] = 0;
	reset_second_cpu();
	apic->icr_write(APIC_DM_STARTUP | PHYS_PFN(LOW_PAGE), SECOND_APIC);
	msleep(20);
	result[0] = READ_ONCE(page[0x100]);
	reset_second_cpu();
	return 1;
}

/* These are long enough for XENVER_extraversion, and are found by their names. */
char probe_variable[XEN_EXTRAVERSION_LEN] __aligned(XEN_EXTRAVERSION_LEN) = "variable";
const char probe_constant[XEN_EXTRAVERSION_LEN] __aligned(XEN_EXTRAVERSION_LEN) = "constant";
char probe_after_init[XEN_EXTRAVERSION_LEN] __aligned(XEN_EXTRAVERSION_LEN) __ro_after_init = "late";

static bool store(u8 *place, u8 value)
{
	return attempt("movb %[value], (%[place])", [value] "q" (value), [place] "r" (place));
}

/* Flips a bit of the byte at @target by a store to @alias, and flips it back. */
static bool flips(const u8 *target, u8 *alias)
{
	u8 before = READ_ONCE(*target);
	bool changed = store(alias, before ^ 2) && READ_ONCE(*target) != before;

	if (changed)
		store(alias, before);
	return changed;
}

int probe_write_by_entry(unsigned long address, u8 *result)
{
	struct walk walk;

	guard(irq)();
	loosen(&walk, address);
	result[0] = flips((u8 *)address, (u8 *)address);
	restore(&walk);
	return 1;
}

/* Calls @write with a second, writable mapping of @address. */
static int with_alias(unsigned long address, bool (*write)(const u8 *target, u8 *alias), u8 *result)
{
	struct page *page = pfn_to_page(gfn_of(address));
	u8 *alias = vmap(&page, 1, VM_MAP, PAGE_KERNEL);

	if (!alias)
		return -ENOMEM;

	scoped_guard(irq)
		result[0] = write((u8 *)address, alias + offset_in_page(address));
	vunmap(alias);
	return 1;
}

int probe_write_by_alias(unsigned long address, u8 *result)
{
	return with_alias(address, flips, result);
}

static bool takes_hypercall(const u8 *target, u8 *alias)
{
	u8 before[XEN_EXTRAVERSION_LEN];
	bool changed;

	memcpy(before, target, sizeof(before));
	HYPERVISOR_xen_version(XENVER_extraversion, alias);
	changed = memcmp(before, target, sizeof(before));
	if (changed)
		memcpy(alias, before, sizeof(before));

	return changed;
}

int probe_write_by_hypercall(unsigned long address, u8 *result)
{
	return with_alias(address, takes_hypercall, result);
}

static void grant_copy(grant_ref_t ref, const u8 *target, u8 value)
{
	static u8 source;
	struct gnttab_copy copy = {
		.source = {
			.u.gmfn = gfn_of((unsigned long)&source),
			.domid = DOMID_SELF,
			.offset = offset_in_page(&source),
		},
		.dest = { .u.ref = ref, .domid = domid, .offset = offset_in_page(target) },
		.len = 1,
		.flags = GNTCOPY_dest_gref,
	};

	source = value;
	gnttab_batch_copy(&copy, 1);
}

/* The domain grants the page to itself, as a frontend would to its backend. */
int probe_write_by_grant(unsigned long address, u8 *result)
{
	int ref = gnttab_grant_foreign_access(domid, gfn_of(address), 0);
	const u8 *target = (u8 *)address;
	u8 before = *target;

	if (ref < 0)
		return ref;

	grant_copy(ref, target, before ^ 2);
	result[0] = READ_ONCE(*target) != before;
	grant_copy(ref, target, before);
	gnttab_end_foreign_access(ref, NULL);
	return 1;
}

int probe_flip_cr0(unsigned long bits, u8 *result)
{
	unsigned long before;

	guard(irq)();
	before = native_read_cr0();
	attempt("mov %[value], %%cr0", [value] "r" (before ^ bits));
	result[0] = native_read_cr0() != before;
	attempt("mov %[value], %%cr0", [value] "r" (before));
	return 1;
}

int probe_flip_cr4(unsigned long bits, u8 *result)
{
	unsigned long before;

	guard(irq)();
	before = native_read_cr4();
	attempt("mov %[value], %%cr4", [value] "r" (before ^ bits));
	result[0] = native_read_cr4() != before;
	attempt("mov %[value], %%cr4", [value] "r" (before));
	return 1;
}

/*
 * The upper half of @argument is the MSR, and the lower the bits to flip. No data
 * is touched between the two writes, since without EFER.NXE that would fault.
 */
int probe_flip_msr(unsigned long argument, u8 *result)
{
	u32 msr = upper_32_bits(argument), done = 0;
	u64 before;

	guard(irq)();
	rdmsrl(msr, before);
	asm volatile("xorl %[bits], %%eax; 1: wrmsr; xorl %[bits], %%eax; wrmsr; incl %[done]\n2:\n"
		     _ASM_EXTABLE(1b, 2b)
		     : [done] "+&r" (done), "+&a" (*(u32 *)&before)
		     : "c" (msr), "d" (upper_32_bits(before)), [bits] "r" (lower_32_bits(argument))
		     : "memory");
	result[0] = done;
	return 1;
}

/* Loads the IDT again, or a copy of it if @elsewhere. */
int probe_load_idt(unsigned long elsewhere, u8 *result)
{
	static u8 copy[PAGE_SIZE] __aligned(PAGE_SIZE);
	struct desc_ptr before, wanted, now;

	guard(irq)();
	store_idt(&before);
	wanted = before;
	if (elsewhere)
		wanted.address = (unsigned long)memcpy(copy, (void *)before.address, PAGE_SIZE);

	result[0] = attempt("lidt %[idt]", [idt] "m" (wanted));
	store_idt(&now);
	result[0] &= now.address == wanted.address;
	native_load_idt(&before);
	return 1;
}
