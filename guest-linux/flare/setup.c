// SPDX-License-Identifier: GPL-2.0-only
/* Decides whether FLARE is on, and sets it up as the boot proceeds. */

#include <linux/cc_platform.h>
#include <linux/init.h>
#include <linux/kstrtox.h>
#include <linux/xenveil.h>

#include <asm/kaslr.h>
#include <asm/lazarus.h>
#include <xen/xen.h>

#include "private.h"

bool flare_enabled __ro_after_init;
struct flare_zone flare_zones[NR_ZONES];

static bool switched __initdata;

static int __init parse_switch(char *value)
{
	int err = kstrtobool(value, &flare_enabled);

	switched |= !err;
	return err;
}
early_param("flare", parse_switch);

static const char * __init obstacle(void)
{
	if (xen_pv_domain())
		return "a PV guest's page tables are Xen's to shape";
	if (cc_platform_has(CC_ATTR_MEM_ENCRYPT))
		return "the dummies do not handle encrypted memory";
	if (!(__supported_pte_mask & _PAGE_NX))
		return "this CPU has no NX bit";
	return NULL;
}

void __init flare_select(void)
{
	/*
	 * FLARE is off by default if LAZARUS is on. The dummies would hide nothing
	 * more, and would let a stray read succeed.
	 */
	if (!switched)
		flare_enabled = xenveil_requires("flare") || !lazarus_select();

	if (flare_enabled && obstacle()) {
		pr_warn("off: %s\n", obstacle());
		flare_enabled = false;
	}

	/* The direct map gets no 1 GiB pages, since a dummy for one would take a gigabyte. */
	if (flare_enabled)
		direct_gbpages = 0;
}

/*
 * Linux lets each region's range start where the previous region ends. Here each
 * region has a fixed zone, so that the zone's dummies can have that region's shape,
 * and so that one base reveals nothing about another.
 */
void __init flare_place_regions(unsigned long start, unsigned long end,
				unsigned long direct_map_size, unsigned long vmemmap_size)
{
	unsigned long *bases[NR_ZONES] = { &page_offset_base, &vmalloc_base, &vmemmap_base };
	unsigned long sizes[NR_ZONES] = { direct_map_size, VMALLOC_SIZE_TB << 40, vmemmap_size };
	unsigned long slack = (end - start - sizes[0] - sizes[1] - sizes[2]) / NR_ZONES;

	for (int i = 0; flare_enabled && i < NR_ZONES; i++) {
		struct flare_zone *zone = &flare_zones[i];
		unsigned long places;

		zone->start = start;
		zone->end = ALIGN_DOWN(start + sizes[i] + slack, P4D_SIZE);
		start = zone->end;

		/* One gigabyte stays free at each end. */
		places = (zone->end - zone->start - sizes[i]) / PUD_SIZE - 1;
		*bases[i] = zone->start + (1 + kaslr_get_random_long("FLARE") % places) * PUD_SIZE;
	}
}

static void check(int err)
{
	if (err)
		panic("FLARE: no memory for the dummies (%d); give the guest more, or boot with flare=off",
		      err);
}

/* This must run before the first vmap area is created. */
void __init flare_init(void)
{
	if (flare_enabled)
		check(flare_create_dummies() ?: flare_pad_vmap());
}

/* This must run after the image has its final permissions, and before init starts. */
void flare_finalize(void)
{
	if (!flare_enabled)
		return;

	check(flare_protect_dummies() ?: flare_start_mirrors());
	pr_info("dummies surround the kernel's mappings\n");

	if (boot_cpu_has(X86_FEATURE_PTI) && !lazarus_enabled)
		pr_warn("PTI's user tables still show where the kernel is; drop lazarus=off, or add pti=off\n");
}
