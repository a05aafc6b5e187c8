// SPDX-License-Identifier: GPL-2.0-only
/*
 * Probes that show whether the layers hold. Only for the guests of the tests.
 *
 * Write "NAME HEX-ARGUMENT" to /sys/kernel/debug/probe/run and read from the
 * same descriptor: the result in hex, or "error ERRNO". probe/ram is the
 * guest's memory as the kernel reads it.
 */

#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "probe.h"

#define ANSWER_SIZE (2 * RESULT_SIZE + 1)
#define PROBE(name) { #name, probe_##name }

static const struct {
	const char *name;
	probe_fn *run;
} probes[] = {
	PROBE(load), PROBE(direct_map), PROBE(alias), PROBE(cross_into), PROBE(cross_out_of),
	PROBE(movs), PROBE(lods), PROBE(cmps), PROBE(sse), PROBE(avx), PROBE(gather), PROBE(self),
	PROBE(hypercall), PROBE(grant_copy), PROBE(grant), PROBE(map_grant), PROBE(mmio),
	PROBE(port), PROBE(write), PROBE(walk), PROBE(repopulate), PROBE(exchange), PROBE(remap),
	PROBE(release), PROBE(rules), PROBE(gfn), PROBE(fill), PROBE(fuzz),
	PROBE(drain), PROBE(emulated_write), PROBE(refused_mapping), PROBE(most_sites),
	PROBE(spare_gfn), PROBE(store), PROBE(mem_access),
	PROBE(warn), PROBE(core_warn), PROBE(oops), PROBE(zeropad), PROBE(fixups),
	PROBE(jump_label), PROBE(static_call),
	PROBE(peek), PROBE(touch), PROBE(jump), PROBE(stack), PROBE(nmis), PROBE(step),
	PROBE(storm), PROBE(backtrace), PROBE(ext4_backtrace),
	PROBE(run), PROBE(write_by_entry), PROBE(write_by_alias), PROBE(write_by_hypercall),
	PROBE(write_by_grant), PROBE(flip_cr0), PROBE(flip_cr4), PROBE(flip_msr), PROBE(load_idt),
	PROBE(start_cpu),
};

/* The ids of this domain, and of the domain that it shares grants with. */
unsigned int domid, peer;
module_param(domid, uint, 0600);
module_param(peer, uint, 0600);

static struct dentry *folder;

static int run_open(struct inode *inode, struct file *file)
{
	file->private_data = kzalloc(ANSWER_SIZE, GFP_KERNEL);
	return file->private_data ? 0 : -ENOMEM;
}

static int run_release(struct inode *inode, struct file *file)
{
	kfree(file->private_data);
	return 0;
}

static ssize_t run_write(struct file *file, const char __user *text, size_t size, loff_t *pos)
{
	char line[64] = {}, name[32];
	u8 result[RESULT_SIZE] = {};
	unsigned long arg = 0;

	if (size >= sizeof(line) || copy_from_user(line, text, size) ||
	    sscanf(line, "%31s %lx", name, &arg) < 1)
		return -EINVAL;

	for (int i = 0; i < ARRAY_SIZE(probes); i++) {
		int length;

		if (strcmp(name, probes[i].name))
			continue;

		length = probes[i].run(arg, result);
		if (length < 0)
			snprintf(file->private_data, ANSWER_SIZE, "error %d", -length);
		else
			*bin2hex(file->private_data, result, length) = '\0';
		return size;
	}

	return -ENOENT;
}

static ssize_t run_read(struct file *file, char __user *text, size_t size, loff_t *pos)
{
	return simple_read_from_buffer(text, size, pos, file->private_data,
				       strlen(file->private_data));
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.open = run_open,
	.release = run_release,
	.write = run_write,
	.read = run_read,
};

/*
 * Copies whole pages, because /proc/kcore reads 8 bytes at a time and Xen would emulate each read.
 */
static ssize_t ram_read(struct file *file, char __user *to, size_t size, loff_t *pos)
{
	static u8 bounce[PAGE_SIZE];

	if (size < PAGE_SIZE || offset_in_page(*pos))
		return -EINVAL;
	if (!pfn_valid(PHYS_PFN(*pos)))
		return 0;

	copy_by_movs(bounce, __va(*pos), PAGE_SIZE);
	*pos += PAGE_SIZE;

	return copy_to_user(to, bounce, PAGE_SIZE) ? -EFAULT : PAGE_SIZE;
}

static const struct file_operations ram_fops = {
	.owner = THIS_MODULE,
	.read = ram_read,
};

static int __init probe_init(void)
{
	u8 result[RESULT_SIZE];

	folder = debugfs_create_dir("probe", NULL);
	debugfs_create_file("run", 0600, folder, NULL, &run_fops);
	debugfs_create_file("ram", 0400, folder, NULL, &ram_fops);

	/* Init code is gone before a test could look at it. */
	probe_load((unsigned long)probe_init, result);
	pr_info("probe: init code reads %8phN\n", result);

	return 0;
}
module_init(probe_init);

static void __exit probe_exit(void)
{
	debugfs_remove(folder);
}
module_exit(probe_exit);

MODULE_DESCRIPTION("Probes for xenveil's tests");
MODULE_LICENSE("GPL");
