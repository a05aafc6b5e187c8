// SPDX-License-Identifier: GPL-2.0-only
/* Code that the kernel generates is hidden while its pages are empty, and written through Xen. */

#include <linux/mm.h>

#include "../khide/private.h"

#define GENERATED	(XEN_KHIDE_generated | XEN_KHIDE_transient)

int khide_hide_generated(void *start, size_t size)
{
	return khide_integrity ? khide_hide_pages(start, size, GENERATED) : 0;
}

int khide_hide_jit(void *start, size_t size)
{
	int err = khide_integrity ? khide_hide_sparingly(start, size, GENERATED) : 0;

	if (err)
		pr_warn_ratelimited("no room for BPF's JIT (%d): raise khide_memory in the guest's config\n",
				    err);

	return err;
}

bool khide_is_generated(const void *addr)
{
	return khide_integrity && khide_flags_at(addr) == GENERATED;
}

bool khide_write_generated(void *addr, const void *bytes, size_t size)
{
	if (!khide_is_generated(addr))
		return false;

	for (size_t done = 0; done < size; done += XEN_KHIDE_MAX_WRITE) {
		size_t part = min_t(size_t, size - done, XEN_KHIDE_MAX_WRITE);
		struct xen_khide_op op = {
			.u.write = {
				.gpa = slow_virt_to_phys(addr + done),
				.next_gfn = PHYS_PFN(slow_virt_to_phys(addr + done + part - 1)),
				.bytes = bytes ? (unsigned long)bytes + done : 0,
				.size = part,
			},
		};
		int err = khide_call(XEN_KHIDE_write, &op);

		/* The callers expect no failure, and would go on to run what was there before. */
		if (err)
			panic("KHide: Xen refused to write generated code (%d)", err);
	}

	return true;
}
