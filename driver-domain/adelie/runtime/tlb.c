// SPDX-License-Identifier: GPL-2.0-only
/*
 * Flushes single addresses from this CPU's TLB. Linux's functions for that would
 * drop all entries of the other processes too, if the kernel has PTI.
 */

#include <linux/mm.h>

#include <asm/invpcid.h>
#include <asm/tlb.h>
#include <asm/tlbflush.h>

#include "private.h"

/* Also drops the page tables that lead to @address, which the CPU caches for each PCID. */
void adelie_flush_tables(unsigned long address)
{
	invlpg(address);
	if (!(cr4_read_shadow() & X86_CR4_PCIDE))
		return;

	if (!cpu_feature_enabled(X86_FEATURE_INVPCID)) {
		/* Each other PCID is then flushed when it is next used. */
		for (u16 asid = 0; asid < TLB_NR_DYN_ASIDS; asid++)
			if (asid != this_cpu_read(cpu_tlbstate.loaded_mm_asid))
				this_cpu_write(cpu_tlbstate.ctxs[asid].ctx_id, 0);
		return;
	}

	/* These are the kernel's PCIDs, as in kern_pcid(). User mode's map no module. */
	for (unsigned long pcid = 1; pcid <= TLB_NR_DYN_ASIDS; pcid++)
		invpcid_flush_one(pcid, address);
}

void adelie_flush_page(unsigned long address)
{
	if (__default_kernel_pte_mask & _PAGE_GLOBAL)
		invlpg(address);
	else
		adelie_flush_tables(address);
}
