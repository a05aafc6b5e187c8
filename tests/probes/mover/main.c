// SPDX-License-Identifier: GPL-2.0-only
/*
 * A module that looks at itself. It is built both ways, the ordinary one being
 * the control. Write "NAME HEX" to mover in debugfs, and read the answer.
 */

#include <linux/debugfs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>

#include "mover.h"

#define ROW(name) { #name, probe_##name }

static const struct {
	const char *name;
	probe_fn *run;
} probes[] = {
	ROW(where), ROW(mapping), ROW(sample), ROW(sleep), ROW(scan), ROW(wake), ROW(spin), ROW(hold),
	ROW(die), ROW(leak), ROW(fixups), ROW(warn), ROW(trace), ROW(label), ROW(calls),
	ROW(shortcuts), ROW(stain), ROW(brief), ROW(stay), ROW(oops), ROW(long), ROW(stale),
};

#define ANSWER_SIZE	(256 * 1024)

static struct dentry *entry;

static int show(struct seq_file *out, void *unused)
{
	unsigned long argument = 0;
	char name[16];

	if (!out->private || sscanf(out->private, "%15s %lx", name, &argument) < 1)
		return -EINVAL;

	for (int i = 0; i < ARRAY_SIZE(probes); i++) {
		if (!strcmp(name, probes[i].name)) {
			probes[i].run(out, argument);
			return 0;
		}
	}

	return -ENOENT;
}

static int open_probes(struct inode *inode, struct file *file)
{
	return single_open_size(file, show, NULL, ANSWER_SIZE);
}

static ssize_t ask(struct file *file, const char __user *text, size_t size, loff_t *unused)
{
	struct seq_file *out = file->private_data;
	char question[64] = "";

	/* The buffer is on the stack and the size varies, so that hardened usercopy checks it. */
	if (size >= sizeof(question) || copy_from_user(question, text, size))
		return -EINVAL;

	kfree(out->private);
	out->private = kstrdup(question, GFP_KERNEL);
	return size;
}

static int close_probes(struct inode *inode, struct file *file)
{
	kfree(((struct seq_file *)file->private_data)->private);
	return single_release(inode, file);
}

static const struct file_operations probe_operations = {
	.owner = THIS_MODULE,
	.open = open_probes,
	.read = seq_read,
	.write = ask,
	.release = close_probes,
};

static long null_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	return 0;
}

static const struct file_operations device_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = null_ioctl,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "mover",
	.fops = &device_operations,
};

static int __init start(void)
{
	int err = misc_register(&device);

	if (!err)
		entry = debugfs_create_file("mover", 0600, NULL, NULL, &probe_operations);
	return err;
}
module_init(start);

static void __exit stop(void)
{
	debugfs_remove(entry);
	misc_deregister(&device);
}
module_exit(stop);

MODULE_DESCRIPTION("xenveil's test probes for Adelie");
MODULE_LICENSE("GPL");
