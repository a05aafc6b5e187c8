// SPDX-License-Identifier: GPL-2.0-only
/* The ways in which the CPU can be made to read a page. */

#include <linux/unaligned.h>
#include <linux/vmalloc.h>

#include <asm/fpu/api.h>

#include "probe.h"

int probe_load(unsigned long code, u8 *result)
{
	for (int i = 0; i < RESULT_SIZE; i += sizeof(u64))
		put_unaligned(READ_ONCE(*(u64 *)(code + i)), (u64 *)(result + i));
	return RESULT_SIZE;
}

int probe_direct_map(unsigned long code, u8 *result)
{
	return probe_load((unsigned long)__va(PFN_PHYS(gfn_of(code))), result);
}

/* A second mapping of the page, with an ordinary page before and after it. */
void *map_between(unsigned long code)
{
	static u8 ordinary[PAGE_SIZE] __aligned(PAGE_SIZE);
	struct page *around = vmalloc_to_page(ordinary);
	struct page *pages[] = { around, pfn_to_page(gfn_of(code)), around };
	void *start = vmap(pages, ARRAY_SIZE(pages), VM_MAP, PAGE_KERNEL);

	return start ? start + PAGE_SIZE : NULL;
}

void unmap_between(void *code)
{
	vunmap(code - PAGE_SIZE);
}

int probe_alias(unsigned long code, u8 *result)
{
	void *alias = map_between(code);

	if (!alias)
		return -ENOMEM;

	probe_load((unsigned long)alias, result);
	unmap_between(alias);
	return RESULT_SIZE;
}

/* Makes one 8-byte load that has only half of its bytes in the page, and returns that half. */
static int cross(unsigned long code, long offset, int shift, u8 *result)
{
	void *alias = map_between(code);

	if (!alias)
		return -ENOMEM;

	put_unaligned(READ_ONCE(*(u64 *)(alias + offset)) >> shift, (u32 *)result);
	unmap_between(alias);
	return sizeof(u32);
}

int probe_cross_into(unsigned long code, u8 *result)
{
	return cross(code, -4, 32, result);
}

/* Returns the last four bytes of the page. */
int probe_cross_out_of(unsigned long code, u8 *result)
{
	return cross(code, PAGE_SIZE - 4, 0, result);
}

int probe_movs(unsigned long code, u8 *result)
{
	copy_by_movs(result, (void *)code, RESULT_SIZE);
	return RESULT_SIZE;
}

int probe_lods(unsigned long code, u8 *result)
{
	asm volatile("lodsq" : "=a" (*(u64 *)result), "+S" (code) : : "memory");
	return sizeof(u64);
}

/* Learns each byte from the flags alone. */
int probe_cmps(unsigned long code, u8 *result)
{
	for (int i = 0; i < 2; i++) {
		bool equal;

		do {
			const void *guess = &result[i], *byte = (void *)code + i;

			asm volatile("cmpsb" : "=@ccz" (equal), "+S" (guess), "+D" (byte) : : "memory");
		} while (!equal && ++result[i]);
	}
	return 2;
}

#define WITH_VECTORS(insns, size) ({					\
	kernel_fpu_begin();						\
	asm volatile(insns : : "r" (code), "r" (result) : "memory");	\
	kernel_fpu_end();						\
	size;								\
})

int probe_sse(unsigned long code, u8 *result)
{
	return WITH_VECTORS("movdqu (%0), %%xmm0; movdqu %%xmm0, (%1)", 16);
}

int probe_avx(unsigned long code, u8 *result)
{
	return WITH_VECTORS("vmovdqu (%0), %%ymm0; vmovdqu %%ymm0, (%1)", 32);
}

int probe_gather(unsigned long code, u8 *result)
{
	static const u32 indexes[] = { 0, 1, 2, 3, 4, 5, 6, 7 };

	memcpy(result, indexes, sizeof(indexes));
	return WITH_VECTORS("vmovdqu (%1), %%ymm1; vpcmpeqd %%ymm2, %%ymm2, %%ymm2;"
			    "vpgatherdd %%ymm2, (%0, %%ymm1, 4), %%ymm0; vmovdqu %%ymm0, (%1)", 32);
}

/* The instruction loads its own bytes, which Xen's emulator has just fetched in order to run it. */
int probe_self(unsigned long unused, u8 *result)
{
	asm volatile(".balign 8; 1: mov 1b(%%rip), %%rax" : "=a" (*(u64 *)result));
	return 7;
}
