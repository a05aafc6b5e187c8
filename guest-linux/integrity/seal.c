// SPDX-License-Identifier: GPL-2.0-only
/* Finds out whether Xen wants integrity, and hands it the kernel's constants at the seal. */

#include <linux/efi.h>
#include <linux/init.h>
#include <linux/mm.h>

#include <asm/desc.h>
#include <asm/realmode.h>
#include <asm/sections.h>

#include "../khide/private.h"

bool khide_integrity __ro_after_init;

void __init khide_detect_integrity(void)
{
	struct xen_khide_op op = {};

	khide_integrity = !khide_call(XEN_KHIDE_integrity, &op) &&
			  op.u.integrity.state != XEN_KHIDE_STATE_off;

	/* The firmware's code shares pages with its data, so it cannot be hidden. */
	if (khide_integrity && efi_enabled(EFI_RUNTIME_SERVICES)) {
		pr_info("with integrity, EFI's runtime services are off\n");
		clear_bit(EFI_RUNTIME_SERVICES, &efi.flags);
		efi_memmap_unmap();
	}
}

/* A CPU that comes online runs this code first. */
static int hide_trampoline(void)
{
	u32 start = real_mode_header->text_start;

	return khide_hide_pages(__va(start), PAGE_ALIGN(real_mode_header->ro_end) - start,
				XEN_KHIDE_transient);
}

static int protect_constants(void)
{
	struct desc_ptr idt;

	store_idt(&idt);

	return khide_hide_pages(__start_rodata, __end_rodata - __start_rodata,
				XEN_KHIDE_constant) ?:
	       khide_hide_pages((void *)idt.address, PAGE_SIZE, XEN_KHIDE_constant);
}

void khide_seal_integrity(void)
{
	struct xen_khide_op op = {};
	int err;

	if (!khide_integrity)
		return;

	/* The kernel would then go on writing to static keys among its constants. */
	if (!rodata_enabled)
		khide_give_up("integrity cannot be combined with rodata=off; drop that");

	if (!cpu_feature_enabled(X86_FEATURE_SMEP))
		khide_give_up("integrity needs SMEP; drop what turns it off, such as clearcpuid=");

	err = hide_trampoline() ?: protect_constants() ?: khide_call(XEN_KHIDE_seal, &op);
	if (err == -ENOSPC)
		khide_give_up("the kernel's constants exceed khide_memory; raise it in the guest's config");
	if (err)
		khide_give_up("Xen refused the kernel's constants (%d); see xl dmesg", err);

	if (IS_ENABLED(CONFIG_BPF_JIT))
		khide_limit_jit();
	pr_info("only hidden code runs in the kernel\n");
}
