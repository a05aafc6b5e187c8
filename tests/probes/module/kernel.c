// SPDX-License-Identifier: GPL-2.0-only
/* Things that the kernel does by reading or writing its own code. */

#include <linux/jump_label.h>
#include <linux/pagemap.h>
#include <linux/refcount.h>
#include <linux/static_call.h>
#include <linux/uaccess.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>

#include <asm/word-at-a-time.h>

#include "probe.h"

int probe_warn(unsigned long unused, u8 *result)
{
	WARN_ON(1);
	return 0;
}

int probe_core_warn(unsigned long unused, u8 *result)
{
	refcount_t count;

	refcount_warn_saturate(&count, REFCOUNT_ADD_UAF);
	return 0;
}

int probe_oops(unsigned long unused, u8 *result)
{
	asm volatile("ud2");
	unreachable();
}

/* The load runs into the guard page, and is finished by its fixup. */
int probe_zeropad(unsigned long unused, u8 *result)
{
	char *page = vmalloc(PAGE_SIZE);

	if (!page)
		return -ENOMEM;

	memcpy(page + PAGE_SIZE - 3, "end", 3);
	put_unaligned(load_unaligned_zeropad(page + PAGE_SIZE - 3), (u64 *)result);
	vfree(page);
	return sizeof(u64);
}

/* Faults in different functions of the core kernel, each of which must recover. */
int probe_fixups(unsigned long unused, u8 *result)
{
	void __user *nowhere = (void __user *)PAGE_SIZE;
	char *page = vmalloc(PAGE_SIZE), text[8];

	if (!page)
		return -ENOMEM;

	result[0] = copy_from_kernel_nofault(text, page + PAGE_SIZE, 8) == -EFAULT;
	result[1] = strncpy_from_user(text, nowhere, 8) == -EFAULT;
	result[2] = !strnlen_user(nowhere, 8);
	result[3] = check_zeroed_user(nowhere, 8) == -EFAULT;
	result[4] = fault_in_readable(nowhere, 8) == 8;
	result[5] = fault_in_writeable(nowhere, 8) == 8;
	vfree(page);
	return 6;
}

static DEFINE_STATIC_KEY_FALSE(key);

static noinline u8 short_jump(void)
{
	return static_branch_unlikely(&key);
}

static noinline u8 long_jump(void)
{
	if (static_branch_likely(&key))
		return 1;
	return 0;
}

/* The five bytes of this jump lie on both sides of a page boundary. */
static noinline u8 split_jump(void)
{
	asm goto(".balign 4096, 0x90; .skip 4094, 0x90\n"
		 "1: .byte " __stringify(BYTES_NOP5) "\n"
		 JUMP_TABLE_ENTRY : : "i" (&key), "i" (0) : : l_yes);
	return 0;
l_yes:
	return 1;
}

int probe_jump_label(unsigned long enable, u8 *result)
{
	if (enable)
		static_branch_enable(&key);
	else
		static_branch_disable(&key);

	result[0] = short_jump();
	result[1] = long_jump();
	result[2] = split_jump();
	return 3;
}

static long mark(u8 *byte)
{
	*byte = 1;
	return 7;
}

DEFINE_STATIC_CALL_NULL(probe_call, mark);

static noinline void tail_call(u8 *byte)
{
	static_call_cond(probe_call)(byte);
}

/* @which picks the call's target: 0 for none, 1 for mark(), and 2 for __static_call_return0(). */
int probe_static_call(unsigned long which, u8 *result)
{
	static_call_update(probe_call, which == 1 ? &mark :
				       which == 2 ? (void *)__static_call_return0 : NULL);

	tail_call(&result[0]);
	static_call_cond(probe_call)(&result[1]);
	result[2] = which ? static_call(probe_call)(&result[1]) : 0;
	return 3;
}
