// SPDX-License-Identifier: GPL-2.0-only
/* Knows the tables that locate code, and hides those of the kernel and of each module. */

#include <linux/init.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/stop_machine.h>

#include <asm/cpufeature.h>
#include <asm/nmi.h>

#include "private.h"

#ifdef CONFIG_MODULES
#include "../../../../kernel/module/internal.h"
#endif

/*
 * The rows of some tables start with the fields that locate code, and go on with
 * fields that the kernel changes, or that are the same in every layout.
 */
#define hide_rows(rows, count, last_field, nonce)					\
	khide_crypt_rows((void *)(rows), count, sizeof(*(rows)),			\
			 offsetofend(typeof(*(rows)), last_field), nonce)

#define hide_kernel_rows(start, stop, last_field)	\
	hide_rows(&(start)[0], (stop) - (start), last_field, KERNEL_NONCE)

static bool wanted __initdata = true;

static int __init parse_tables(char *value)
{
	return kstrtobool(value, &wanted);
}
early_param("khide.tables", parse_tables);

/* Modules may load before the seal, so the key is drawn early. */
static int __init prepare_key(void)
{
	if (khide_enabled && wanted && boot_cpu_has(X86_FEATURE_AES) &&
	    boot_cpu_has(X86_FEATURE_XMM4_1))
		khide_draw_key();

	return 0;
}
early_initcall(prepare_key);

static int __init hide_while_stopped(void *sorted_names)
{
	stop_nmi();

	if (IS_ENABLED(CONFIG_KALLSYMS))
		khide_hide_kallsyms(sorted_names);

	if (IS_ENABLED(CONFIG_UNWINDER_ORC)) {
		khide_crypt_table(__start_orc_unwind_ip, __stop_orc_unwind_ip, KERNEL_NONCE);
		khide_crypt_table(__start_orc_unwind, __stop_orc_unwind, KERNEL_NONCE);
		khide_crypt_table(orc_lookup, orc_lookup_end, KERNEL_NONCE);
	}

	khide_crypt_table(__start___ex_table, __stop___ex_table, KERNEL_NONCE);
	hide_kernel_rows(__start_static_call_sites, __stop_static_call_sites, addr);
#ifdef CONFIG_GENERIC_BUG
	hide_kernel_rows(__start___bug_table, __stop___bug_table, bug_addr_disp);
#endif
#ifdef CONFIG_JUMP_LABEL
	hide_kernel_rows(__start___jump_table, __stop___jump_table, target);
#endif
#ifdef CONFIG_MODULES
	hide_kernel_rows(__start___ksymtab, __stop___ksymtab, value_offset);
	hide_kernel_rows(__start___ksymtab_gpl, __stop___ksymtab_gpl, value_offset);
#endif

	WRITE_ONCE(khide_tables_from, __START_KERNEL_map);
	restart_nmi();
	return 0;
}

void __init khide_hide_kernel_tables(void)
{
	u8 *names = NULL;

	if (!wanted)
		return;

	if (!khide_has_key())
		khide_give_up("the CPU lacks AES-NI, which hides the kernel's tables; boot with khide.tables=off to leave them readable");

	if (IS_ENABLED(CONFIG_KALLSYMS)) {
		names = khide_sort_names();
		if (!names)
			khide_give_up("there is no memory to hide kallsyms; give the guest more");
	}

	ftrace_hide_records(NULL);
	stop_machine(hide_while_stopped, names, NULL);
	kvfree(names);
}

#ifdef CONFIG_MODULES

/* A module keeps these lists of places in its code, although only its loading needs them. */
static const char * const spent_sections[] = {
	".altinstructions", ".call_sites", ".retpoline_sites", ".return_sites", ".smp_locks",
	"__patchable_function_entries",
};

static void hide_section(const char *name, void *start, size_t size, u64 nonce)
{
	if (match_string(spent_sections, ARRAY_SIZE(spent_sections), name) >= 0)
		memset(start, 0, size);
	else if (!strcmp(name, "__mcount_loc") || !strcmp(name, "_kprobe_blacklist"))
		khide_hide_addresses(start, size / sizeof(long), sizeof(long));
	else if (strstarts(name, ".orc_unwind") || !strcmp(name, "__ex_table"))
		khide_crypt_table(start, start + size, nonce);
#ifdef CONFIG_GENERIC_BUG
	else if (!strcmp(name, "__bug_table"))
		khide_crypt_rows(start, size / sizeof(struct bug_entry), sizeof(struct bug_entry),
				 sizeof_field(struct bug_entry, bug_addr_disp), nonce);
#endif
}

/* Call this just before the module is formed: nobody sees its tables yet, and they are writable. */
void khide_hide_module_tables(struct module *mod, const struct load_info *info)
{
	u64 nonce;

	if (!khide_has_key())
		return;

	nonce = khide_draw_nonce(mod);
	for (unsigned int i = 0; i < info->hdr->e_shnum; i++) {
		const Elf_Shdr *each = &info->sechdrs[i];

		if ((each->sh_flags & (SHF_ALLOC | SHF_EXECINSTR)) == SHF_ALLOC)
			hide_section(info->secstrings + each->sh_name, (void *)each->sh_addr,
				     each->sh_size, nonce);
	}

	hide_rows(mod->syms, mod->num_syms, value_offset, nonce);
	hide_rows(mod->gpl_syms, mod->num_gpl_syms, value_offset, nonce);
	hide_rows(mod->static_call_sites, mod->num_static_call_sites, addr, nonce);
#ifdef CONFIG_JUMP_LABEL
	hide_rows(mod->jump_entries, mod->num_jump_entries, target, nonce);
#endif
}

#ifdef CONFIG_KALLSYMS
/* The kernel has no use for a symbol's size, which would tell where the function's epilogue is. */
static void hide_symbols(struct mod_kallsyms *kallsyms)
{
	khide_hide_addresses(&kallsyms->symtab->st_value, kallsyms->num_symtab, sizeof(Elf_Sym));
	for (unsigned int i = 0; i < kallsyms->num_symtab; i++)
		kallsyms->symtab[i].st_size = 0;
}
#endif

/* These wait until ftrace has enabled the module, as it searches all symbols for each record. */
void khide_hide_module_symbols(struct module *mod)
{
	if (!khide_has_key())
		return;

	ftrace_hide_records(mod);
#ifdef CONFIG_KALLSYMS
	hide_symbols(rcu_dereference_protected(mod->kallsyms, true));
	hide_symbols(&mod->core_kallsyms);
#endif
}

#endif /* CONFIG_MODULES */
