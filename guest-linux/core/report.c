// SPDX-License-Identifier: GPL-2.0-only
/* Tells "xenveil status" of the layers that only the guest knows of. docs/commands.md has the keys. */

#define pr_fmt(fmt) "xenveil: " fmt

#include <linux/diversity.h>
#include <linux/flare.h>
#include <linux/init.h>
#include <linux/workqueue.h>
#include <linux/xenveil.h>

#include <asm/lazarus.h>
#include <xen/xen.h>
#include <xen/xenbus.h>

#define FOLDER	"data/xenveil"
#define VERSION	"1"

static bool connected;

static int write_layer(const char *name, bool active)
{
	return xenbus_write(XBT_NIL, FOLDER, name, active ? "on" : "off");
}

static void report(struct work_struct *work)
{
	/* The version comes last, and says that the others are there. */
	int err = write_layer("diversity", diversity_in_force()) ?:
		  write_layer("lazarus", lazarus_enabled) ?:
		  write_layer("flare", flare_enabled) ?:
		  xenbus_write(XBT_NIL, FOLDER, "version", VERSION);

	if (err)
		pr_warn("cannot write to xenstore (%d)\n", err);
}

static DECLARE_WORK(report_work, report);

void xenveil_report(void)
{
	if (READ_ONCE(connected))
		schedule_work(&report_work);
}

static void on_new_domain(struct xenbus_watch *watch, const char *path, const char *token)
{
	WRITE_ONCE(connected, true);
	xenveil_report();
}

/* A watch fires when it is set, and again after a restore, which empties xenstore. */
static struct xenbus_watch watch = { .node = "domid", .callback = on_new_domain };

static int on_xenstore(struct notifier_block *block, unsigned long event, void *data)
{
	if (register_xenbus_watch(&watch))
		pr_warn("cannot watch xenstore\n");

	return NOTIFY_DONE;
}

static struct notifier_block xenstore_block = { .notifier_call = on_xenstore };

static int __init start_reporting(void)
{
	return xen_domain() && !xen_initial_domain() ? register_xenstore_notifier(&xenstore_block) : 0;
}
late_initcall(start_reporting);
