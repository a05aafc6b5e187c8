// SPDX-License-Identifier: GPL-2.0-only
/* Decides whether LAZARUS is on, and maps its stubs. */

#define pr_fmt(fmt) "LAZARUS: " fmt

#include <linux/cc_platform.h>
#include <linux/gfp.h>
#include <linux/init.h>
#include <linux/kstrtox.h>
#include <linux/mm.h>

#include <xen/xen.h>

#include "stubs.h"

bool lazarus_enabled __ro_after_init = true;

static int __init parse_switch(char *value)
{
	return kstrtobool(value, &lazarus_enabled);
}
early_param("lazarus", parse_switch);

static const char * __init obstacle(void)
{
	if (xen_pv_domain())
		return "a PV guest cannot have PTI";
	if (cc_platform_has(CC_ATTR_GUEST_MEM_ENCRYPT))
		return "the stubs do not handle an encrypted guest's exceptions";
	if (!(__supported_pte_mask & _PAGE_NX))
		return "this CPU has no NX bit";
	return NULL;
}

bool __init lazarus_select(void)
{
	if (lazarus_enabled && obstacle()) {
		pr_warn("off: %s\n", obstacle());
		lazarus_enabled = false;
	}

	return lazarus_enabled;
}

static void __init map_page(unsigned long address, phys_addr_t frame, pgprot_t prot)
{
	unsigned int level;
	pte_t *pte = lookup_address(address, &level);

	if (pte && level == PG_LEVEL_4K && !pte_none(*pte))
		panic("LAZARUS: the place of the stubs is taken; boot with lazarus=off");

	set_pte_vaddr(address, pfn_pte(PHYS_PFN(frame), prot));
}

void __init lazarus_map(void (*share)(unsigned long start, unsigned long end))
{
	unsigned int cpus = min(nr_cpu_ids, LAZARUS_MAX_CPUS);
	size_t size = PAGE_ALIGN(LAZARUS_SCRATCH(cpus) - LAZARUS_DATA);
	u16 *data;

	data = alloc_pages_exact(size, GFP_KERNEL | __GFP_ZERO);
	if (!data)
		panic("LAZARUS: out of memory; give the guest more");
	*data = __KERNEL_DS;

	for (u8 *code = lazarus_stubs; code < lazarus_stubs_end; code += PAGE_SIZE)
		map_page(runs_at(code), __pa_symbol(code), PAGE_KERNEL_ROX);
	for (size_t at = 0; at < size; at += PAGE_SIZE)
		map_page(LAZARUS_DATA + at, __pa(data) + at, PAGE_KERNEL);

	share(LAZARUS_BASE, runs_at(lazarus_gates));
	share(LAZARUS_DATA, LAZARUS_DATA + size);
}
