// SPDX-License-Identifier: GPL-2.0-only
/*
 * Adelie's hooks in the module loader. Linux loads and patches a module at its home
 * address as usual, and only then does the code start to move.
 */

#include <linux/slab.h>
#include <linux/sort.h>
#include <linux/xenveil.h>

#include "private.h"
#include "sections.h"

/* Padding each section to this size keeps the module's size independent of their order. */
#define UNIT_ALIGN	16

#define MAX_REASON	160

static bool required __ro_after_init;

bool adelie_in_force(void)
{
	return adelie_available() && READ_ONCE(adelie_period_ms);
}

bool __init adelie_require(void)
{
	required = true;
	return adelie_in_force();
}

static bool is_text(const Elf_Shdr *section)
{
	return (section->sh_flags & SHF_ALLOC) &&
	       section->sh_entsize >> SH_ENTSIZE_TYPE_SHIFT == MOD_TEXT;
}

static bool is_fixed(const struct load_info *info, const Elf_Shdr *section)
{
	return strstarts(name_of(info, section), ADELIE_FIXED_TEXT);
}

static int by_place(const void *a, const void *b)
{
	const Elf_Shdr *const *left = a, *const *right = b;

	return ((*left)->sh_entsize > (*right)->sh_entsize) -
	       ((*left)->sh_entsize < (*right)->sh_entsize);
}

/*
 * Lays the text out again: first the code that moves, and then, from a new page on,
 * the code that stays. The order within each part is kept.
 */
int adelie_layout_module(struct module *mod, struct load_info *info)
{
	unsigned int *size = &mod->mem[MOD_TEXT].size, count = 0;
	Elf_Shdr **order;
	size_t unused;

	if (!find_section(info, ADELIE_KEYS_SECTION, &unused))
		return 0;

	order = kvcalloc(info->hdr->e_shnum, sizeof(*order), GFP_KERNEL);
	if (!order)
		return -ENOMEM;

	for (unsigned int i = 0; i < info->hdr->e_shnum; i++)
		if (is_text(&info->sechdrs[i]))
			order[count++] = &info->sechdrs[i];
	sort(order, count, sizeof(*order), by_place, NULL);

	*size = 0;
	for (int fixed = false; fixed <= true; fixed++) {
		*size = PAGE_ALIGN(*size);
		for (unsigned int i = 0; i < count; i++) {
			if (is_fixed(info, order[i]) != fixed)
				continue;
			order[i]->sh_entsize = module_get_offset_and_type(mod, MOD_TEXT, order[i],
									  order[i] - info->sechdrs);
			*size = ALIGN(*size, UNIT_ALIGN);
		}
	}

	kvfree_sensitive(order, count * sizeof(*order));
	return 0;
}

static int adopt_code(struct adelie_module *m, const struct load_info *info)
{
	size_t size;
	const struct adelie_keys *keys = find_section(info, ADELIE_KEYS_SECTION, &size);

	if (!keys)
		return 0;

	if (size != sizeof(*keys) || keys->version != ADELIE_VERSION) {
		pr_err("%s was built for another version of Adelie; rebuild it\n", m->mod->name);
		return -ENOEXEC;
	}

	m->keys = keys;
	m->home = (unsigned long)m->mod->mem[MOD_TEXT].base;
	for (const Elf_Shdr *each = info->sechdrs; each < info->sechdrs + info->hdr->e_shnum; each++)
		if (is_text(each) && !is_fixed(info, each))
			m->size = max(m->size, PAGE_ALIGN((unsigned long)(each->sh_addr + each->sh_size)) - m->home);

	return 0;
}

static int enlist(struct adelie_module *m)
{
	guard(adelie)();

	for (m->index = 1; m->index < MAX_MODULES && adelie_modules[m->index]; m->index++)
		;
	if (m->index == MAX_MODULES) {
		pr_err("not loading %s: the limit is %d modules\n", m->mod->name, MAX_MODULES - 1);
		return -ENOSPC;
	}

	if (m->keys)
		adelie_start_at_home(m);

	/* Unwinders read this table without the lock. */
	smp_store_release(&adelie_modules[m->index], m);
	WRITE_ONCE(adelie_modules_end, max(adelie_modules_end, m->index + 1));
	return 0;
}

static int explain(struct adelie_module *m, const char *why_fixed)
{
	if (m->keys && adelie_available())
		return 0;

	why_fixed = m->keys ? "this is a PV guest" : why_fixed ?: "it was not built to move";
	if (required) {
		pr_err("not loading %s, which xenveil.require= wants to move: %s\n", m->mod->name,
		       why_fixed);
		return -ENOEXEC;
	}

	m->why_fixed = kstrndup(why_fixed, MAX_REASON, GFP_KERNEL);
	return m->why_fixed ? 0 : -ENOMEM;
}

/* Call this after the kernel has patched the module, and while the module is still writable. */
int adelie_add_module(struct module *mod, const struct load_info *info, const char *why_fixed)
{
	struct adelie_module *m;
	int err;

	if (!mod->mem[MOD_TEXT].size)
		return 0;

	m = kzalloc(sizeof(*m), GFP_KERNEL);
	if (!m)
		return -ENOMEM;

	m->mod = mod;
	INIT_LIST_HEAD(&m->moving);
	err = adopt_code(m, info) ?: explain(m, why_fixed);
	if (!err)
		adelie_choose_calls(m, info);
	if (!err && !m->why_fixed && m->size)
		err = adelie_redirect_branches(m, info);
	err = err ?: enlist(m);
	if (err) {
		kvfree(m->destinations);
		kfree(m->why_fixed);
		kfree(m);
	}

	return err;
}

static struct adelie_module *find(const struct module *mod)
{
	struct adelie_module *m;

	guard(adelie)();
	for_each_adelie_module(m)
		if (m->mod == mod)
			return m;

	return NULL;
}

/*
 * A module must stop moving before it becomes MODULE_STATE_UNFORMED. From then on
 * the unwinder ignores it, and could not carry a call over to a new key.
 */
void adelie_settle_module(struct module *mod)
{
	struct adelie_module *m = find(mod);

	if (!m || !m->keys)
		return;

	scoped_guard(adelie)
		list_del_init(&m->moving);
	synchronize_rcu();
}

void adelie_remove_module(struct module *mod)
{
	struct adelie_module *m = find(mod);

	if (!m)
		return;

	scoped_guard(adelie) {
		adelie_stop_moving(m);
		WRITE_ONCE(adelie_modules[m->index], NULL);
	}

	kvfree(m->destinations);
	kfree(m->why_fixed);
	kfree_rcu(m, rcu);
	xenveil_report();
}

static int module_notify(struct notifier_block *block, unsigned long state, void *mod)
{
	struct adelie_module *m = state == MODULE_STATE_COMING ? find(mod) : NULL;
	int err;

	if (!m)
		return NOTIFY_DONE;

	err = m->why_fixed || !m->size ? 0 : adelie_start_moving(m);
	if (err)
		pr_err("not loading %s, as there is no memory to move it (%d)\n", m->mod->name, err);

	xenveil_report();
	return notifier_from_errno(err);
}

/*
 * This notifier runs first, because the others may call the module. Its branches
 * already lead to the gates, so it cannot run until it has moved once.
 */
static struct notifier_block module_block = { .notifier_call = module_notify, .priority = INT_MAX };

static int __init watch_modules(void)
{
	return register_module_notifier(&module_block);
}
early_initcall(watch_modules);
