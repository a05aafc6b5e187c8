// SPDX-License-Identifier: GPL-2.0-only
/*
 * A GCC plugin for x86-64 that gives every seed different code. Hiding code
 * helps only against an attacker who has no copy of it.
 *
 * Its arguments, each after -fplugin-arg-diversify-:
 *
 *   seed-file=FILE		the secret, which must not be on a command line
 *   fresh-seed			instead: a new one for each file
 *   nops=tuned|off|PERCENT	a number is a flat rate for all instructions
 *   registers=on|off
 *   lift=tuned|all|off		tuned leaves the calls in loops
 *   stamp=TEXT			ignored: a change makes kbuild and ccache rebuild
 */

#include "diversify.h"

#include "context.h"
#include "diagnostic-core.h"
#include "plugin-version.h"
#include "stringpool.h"
#include "attribs.h"
#include "tree-pass.h"

int plugin_is_GPL_compatible;

enum mode { OFF, TUNED, EVERYWHERE };

static enum mode nops = TUNED, lift = TUNED;
static unsigned int nop_percent;
static bool registers = true;

static void rearrange(void)
{
	/* Naked functions and split stacks depend on their exact instructions. */
	if (flag_split_stack || lookup_attribute("naked", DECL_ATTRIBUTES(current_function_decl)))
		return;

	if (lift != OFF)
		lift_calls(lift == EVERYWHERE);

	if (nops == TUNED)
		insert_tuned_nops();
	else if (nops == EVERYWHERE)
		insert_flat_nops(nop_percent);
}

struct function_pass : rtl_opt_pass {
	void (*run)(void);

	function_pass(const char *name, void (*body)(void)) :
		rtl_opt_pass({ RTL_PASS, name, OPTGROUP_NONE, TV_NONE, 0, 0, 0, 0, 0 }, g), run(body)
	{
	}

	unsigned int execute(function *unused) override
	{
		run();
		return 0;
	}
};

static void add_pass(const char *name, void (*run)(void), enum pass_positioning_ops side,
		     const char *neighbour)
{
	struct register_pass_info info = { new function_pass(name, run), neighbour, 1, side };

	register_callback("diversify", PLUGIN_PASS_MANAGER_SETUP, NULL, &info);
}

static bool parse_nops(const char *value)
{
	size_t digits = strspn(value, "0123456789");

	if (digits && digits <= 3 && !value[digits]) {
		nops = EVERYWHERE;
		nop_percent = atoi(value);
		return nop_percent >= 1 && nop_percent <= 100;
	}

	nops = strcmp(value, "off") ? TUNED : OFF;
	return nops == OFF || !strcmp(value, "tuned");
}

static bool parse_setting(const char *key, const char *value)
{
	if (!strcmp(key, "nops"))
		return parse_nops(value);

	if (!strcmp(key, "registers")) {
		registers = !strcmp(value, "on");
		return registers || !strcmp(value, "off");
	}

	if (!strcmp(key, "lift")) {
		lift = !strcmp(value, "tuned") ? TUNED : !strcmp(value, "all") ? EVERYWHERE : OFF;
		return lift != OFF || !strcmp(value, "off");
	}

	return !strcmp(key, "stamp");
}

static bool parse_arguments(const struct plugin_name_args *plugin)
{
	const char *seed_file = NULL, *problem;
	bool fresh = false;
	int i;

	for (i = 0; i < plugin->argc; i++) {
		const char *key = plugin->argv[i].key, *value = plugin->argv[i].value ?: "";

		if (!strcmp(key, "seed-file")) {
			seed_file = value;
		} else if (!strcmp(key, "fresh-seed")) {
			fresh = true;
		} else if (!parse_setting(key, value)) {
			error("diversify: unknown setting %<%s=%s%>; use %s", key, value,
			      "nops=tuned|off|1..100, registers=on|off or lift=tuned|all|off");
			return false;
		}
	}

	if (fresh == !!seed_file) {
		error("diversify: give either %qs or %qs", "-fplugin-arg-diversify-seed-file=FILE",
		      "-fplugin-arg-diversify-fresh-seed");
		return false;
	}

	problem = fresh ? draw_seed() : read_seed(seed_file);
	if (problem)
		error("diversify: no seed in %qs: %s; put 64 random hex digits there",
		      seed_file ?: "getentropy()", problem);

	return !problem;
}

int plugin_init(struct plugin_name_args *plugin, struct plugin_gcc_version *running)
{
	if (!plugin_default_version_check(running, &gcc_version)) {
		error("diversify: built for another GCC, %s of %s, than this %s of %s; %s",
		      gcc_version.basever, gcc_version.datestamp, running->basever,
		      running->datestamp, "rebuild the plugin with this compiler's plugin headers");
		return 1;
	}

	if (!parse_arguments(plugin))
		return 1;

	if (registers)
		add_pass("diversify_registers", shuffle_registers, PASS_POS_INSERT_BEFORE, "ira");
	add_pass("diversify_layout", rearrange, PASS_POS_INSERT_AFTER, "mach");

	return 0;
}
