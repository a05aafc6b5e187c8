// SPDX-License-Identifier: GPL-2.0-only
/*
 * A GCC plugin that prepares a module's code for running at any address.
 *
 * Each function encrypts its return address with %r15, and each operand that was
 * relative to %rip becomes absolute, which the kernel's code model allows. Marks,
 * which adelie-marks.h describes, tell the link step what only the compiler knows.
 */

#define INCLUDE_STRING

/* GCC's headers work only in this order. */
#include "gcc-plugin.h"
#include "backend.h"
#include "rtl.h"
#include "tree.h"
#include "memmodel.h"
#include "emit-rtl.h"
#include "context.h"
#include "diagnostic-core.h"
#include "output.h"
#include "plugin-version.h"
#include "tree-pass.h"

#include "../adelie/include/adelie-marks.h"

using std::string;

int plugin_is_GPL_compatible;

/* How many words of stack arguments a variadic function gets from a caller outside its module. */
#define VARIADIC_WORDS 24

#define ENCRYPT "addq\t%r15, (%rsp)"
#define DECRYPT "subq\t%r15, (%rsp)"

/*
 * A return leaves its address below the stack pointer, where it could survive in a
 * later frame. This overwrites it.
 */
#define WIPE "movq\t%rsp, -8(%rsp)"

/* Returns assembly that marks the next instruction. @words counts arguments on the stack. */
static string mark_here(int kind, long words)
{
	static unsigned int count;
	string label = ".Ladelie" + std::to_string(count++);

	return ".pushsection " ADELIE_MARKS_SECTION ", \"\", @progbits; .quad " + label +
	       "; .long " + std::to_string(kind) + ", " + std::to_string(words) +
	       "; .popsection; " + label + ": ";
}

static rtx assembly(const string &text)
{
	rtx body = gen_rtx_ASM_INPUT_loc(VOIDmode, ggc_strdup(text.c_str()), BUILTINS_LOCATION);

	MEM_VOLATILE_P(body) = 1;
	return body;
}

static bool is_asm_with_call(rtx_insn *insn)
{
	rtx operands = NONJUMP_INSN_P(insn) ? extract_asm_operands(PATTERN(insn)) : NULL_RTX;

	return operands && strstr(ASM_OPERANDS_TEMPLATE(operands), "call");
}

static void rewrite_call(rtx_insn *insn)
{
	rtx size = XEXP(get_call_rtx_from(insn), 1);
	long words = CONST_INT_P(size) ? CEIL(INTVAL(size), 8) : 0;
	rtx_insn *next = next_nonnote_nondebug_insn(insn);

	if (SIBLING_CALL_P(insn)) {
		emit_insn_before(assembly(mark_here(ADELIE_MARK_RETURN, 0) + DECRYPT "; " +
					  mark_here(ADELIE_MARK_TAIL_CALL, words)), insn);
		return;
	}

	if (words)
		emit_insn_before(assembly(mark_here(ADELIE_MARK_CALL, words)), insn);

	/*
	 * A call that does not return needs no WIPE. unreachable() may follow it, as an
	 * asm that must stay next to the call.
	 */
	if (next && NONJUMP_INSN_P(next) && asm_noperands(PATTERN(next)) >= 0)
		next = next_nonnote_nondebug_insn(next);
	if (next && !BARRIER_P(next))
		emit_insn_after(assembly(WIPE), insn);
}

static void rewrite_function(void)
{
	long words = cfun->stdarg ? VARIADIC_WORDS : CEIL(crtl->args.size.to_constant(), 8);

	for (rtx_insn *insn = get_insns(); insn; insn = NEXT_INSN(insn)) {
		if (CALL_P(insn))
			rewrite_call(insn);
		else if (JUMP_P(insn) && returnjump_p(insn))
			emit_insn_before(assembly(mark_here(ADELIE_MARK_RETURN, 0) + DECRYPT), insn);
		else if (is_asm_with_call(insn))
			emit_insn_after(assembly(WIPE), insn);
	}

	emit_insn_after(assembly(mark_here(ADELIE_MARK_FUNCTION, words) + ENCRYPT), get_insns());
}

struct rewrite_pass : rtl_opt_pass {
	rewrite_pass() :
		rtl_opt_pass({ RTL_PASS, "adelie", OPTGROUP_NONE, TV_NONE, 0, 0, 0, 0, 0 }, g)
	{
	}

	unsigned int execute(function *unused) override
	{
		rewrite_function();
		return 0;
	}
};

static bool has(const string &text, const char *part)
{
	return text.find(part) != string::npos;
}

static bool has_indirect_branch(const string &line)
{
	size_t star = line.find('*');
	size_t end = star && star != string::npos ? line.find_last_not_of(" \tq", star - 1) + 1 : 0;

	return (end >= 4 && !line.compare(end - 4, 4, "call")) ||
	       (end >= 3 && !line.compare(end - 3, 3, "jmp"));
}

static void drop_rip(string &line, const string &spelling)
{
	for (size_t at; (at = line.find(spelling)) != string::npos;) {
		size_t start = at ? line.find_last_of(" \t,", at - 1) + 1 : 0;
		string offset = line.substr(start, at - start);
		size_t before = start ? line.find_last_not_of(" \t", start - 1) : string::npos;
		bool bare = offset.empty() && before >= 3 && before != string::npos &&
			    has(line.substr(before - 3, 4), "lea");

		/* _THIS_IP_ becomes the instruction's own home address. */
		line.replace(start, at - start + spelling.size(), offset == "0" || bare ? "." : offset);
	}
}

/* This works on the compiler's output text, because inline assembly spells its operands out. */
static string rewrite_line(string line)
{
	size_t start = line.find_first_not_of(" \t");

	if (start == string::npos || line[start] == '#' || !line.compare(start, 4, ".asc") ||
	    !line.compare(start, 7, ".string") || !line.compare(start, 5, ".file"))
		return line;

	if (has(line, "%r15") && !has(line, ".Ladelie"))
		error("adelie: %qs uses a register that moving modules reserve; %s",
		      line.substr(start, line.size() - start - 1).c_str(),
		      "use another, or build this module with ADELIE=n");

	/*
	 * A paravirtual call stays as it is. The kernel turns it into a direct call,
	 * and recognizes it by its length.
	 */
	if (has_indirect_branch(line))
		return has(line, "pv_ops") ? line : mark_here(ADELIE_MARK_INDIRECT_BRANCH, 0) + line;

	drop_rip(line, "(%rip)");
	drop_rip(line, "(% rip)");
	return line;
}

static ssize_t write_output(void *file, const char *data, size_t size)
{
	static string line;

	for (size_t i = 0; i < size; i++) {
		line += data[i];
		if (data[i] == '\n') {
			if (fputs(rewrite_line(line).c_str(), (FILE *)file) == EOF)
				return 0;
			line.clear();
		}
	}

	return size;
}

static int close_output(void *file)
{
	return fclose((FILE *)file);
}

static void filter_output(void *unused, void *unused_too)
{
	if (!asm_out_file)
		return;

	asm_out_file = fopencookie(asm_out_file, "w", { NULL, write_output, NULL, close_output });
	if (!asm_out_file)
		fatal_error(UNKNOWN_LOCATION, "adelie: out of memory");
}

/* Filters the last lines early enough for an error in them to fail the compilation. */
static void flush_output(void *unused, void *unused_too)
{
	if (asm_out_file)
		fflush(asm_out_file);
}

int plugin_init(struct plugin_name_args *plugin, struct plugin_gcc_version *running)
{
	/* This pass follows those of diversity, which must put nothing between our instructions. */
	struct register_pass_info pass = { NULL, "shorten", 1, PASS_POS_INSERT_BEFORE };

	if (!plugin_default_version_check(running, &gcc_version)) {
		error("adelie: built for GCC %s of %s; rebuild the kernel with this one",
		      gcc_version.basever, gcc_version.datestamp);
		return 1;
	}

	pass.pass = new rewrite_pass();
	register_callback(plugin->base_name, PLUGIN_PASS_MANAGER_SETUP, NULL, &pass);
	register_callback(plugin->base_name, PLUGIN_START_UNIT, filter_output, NULL);
	register_callback(plugin->base_name, PLUGIN_FINISH_UNIT, flush_output, NULL);
	return 0;
}
