// SPDX-License-Identifier: GPL-2.0-only
/* Tells "xenveil status" of the layers that only the guest knows of. docs/commands.md has the keys. */

#define pr_fmt(fmt) "xenveil: " fmt

#include <linux/adelie.h>
#include <linux/diversity.h>
#include <linux/flare.h>
#include <linux/init.h>
#include <linux/khide-tables.h>
#include <linux/seq_buf.h>
#include <linux/workqueue.h>
#include <linux/xenveil.h>

#include <asm/lazarus.h>
#include <asm/sections.h>
#include <xen/xen.h>
#include <xen/xenbus.h>

#define FOLDER	"data/xenveil"
#define VERSION	"1"

/* xenstore's default quota for a value. */
#define MAX_VALUE	2048

static bool connected;

static void report(struct work_struct *work);
static DECLARE_WORK(report_work, report);

static int write_layer(const char *name, bool active)
{
	return xenbus_write(XBT_NIL, FOLDER, name, active ? "on" : "off");
}

/* Writes the text of /proc/adelie, in parts that fit xenstore's quota. */
static int write_modules(void)
{
	static char buffer[MAX_VALUE];
	unsigned int next = 0, parts = 0;
	struct seq_buf text;
	char key[24];
	int err = 0;

	for (; !err; parts++) {
		seq_buf_init(&text, buffer, sizeof(buffer));
		adelie_describe(&text, &next);
		if (!seq_buf_used(&text))
			break;
		snprintf(key, sizeof(key), "adelie-%u", parts);
		err = xenbus_write(XBT_NIL, FOLDER, key, seq_buf_str(&text));
	}

	return err ?: xenbus_printf(XBT_NIL, FOLDER, "adelie-parts", "%u", parts);
}

static void report(struct work_struct *work)
{
	/* The version is written last, so a reader that finds it also finds the other keys. */
	int err = write_layer("diversity", diversity_in_force()) ?:
		  write_layer("khide-tables", khide_hides_table(_text)) ?:
		  write_layer("lazarus", lazarus_enabled) ?:
		  write_layer("flare", flare_enabled) ?:
		  write_layer("adelie", adelie_in_force()) ?: write_modules() ?:
		  xenbus_write(XBT_NIL, FOLDER, "version", VERSION);

	if (err)
		pr_warn_ratelimited("cannot write to xenstore (%d)\n", err);
}

void xenveil_report(void)
{
	if (READ_ONCE(connected))
		queue_work(system_freezable_wq, &report_work);
}

static void on_new_domain(struct xenbus_watch *watch, const char *path, const char *token)
{
	WRITE_ONCE(connected, true);
	xenveil_report();
}

/* A watch fires when it is set, and again after a restore, which empties xenstore. */
static struct xenbus_watch watch = { .node = "domid", .callback = on_new_domain };

static void on_audit(struct xenbus_watch *watch, const char *path, const char *token)
{
	adelie_note_use();
}

/* "xenveil audit" writes to this node, so that it can see the modules of an idle guest move. */
static struct xenbus_watch audit_watch = { .node = "control/xenveil-audit", .callback = on_audit };

static int on_xenstore(struct notifier_block *block, unsigned long event, void *data)
{
	if (register_xenbus_watch(&watch) || register_xenbus_watch(&audit_watch))
		pr_warn("cannot watch xenstore\n");

	return NOTIFY_DONE;
}

static struct notifier_block xenstore_block = { .notifier_call = on_xenstore };

static int __init start_reporting(void)
{
	return xen_domain() && !xen_initial_domain() ? register_xenstore_notifier(&xenstore_block) : 0;
}

/*
 * "xenveil start" takes the first report as proof that the guest has booted. So
 * this initcall comes after KHide's seal and, by the order of linking, after the
 * check of xenveil.require=.
 */
late_initcall_sync(start_reporting);
