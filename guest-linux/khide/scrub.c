// SPDX-License-Identifier: GPL-2.0-only
/*
 * A module's file holds the same bytes as its hidden code. KHide turns
 * init_on_free on, which erases each copy when its memory is freed. That leaves
 * the page cache, which nobody frees while there is room.
 */

#include <linux/cred.h>
#include <linux/fadvise.h>
#include <linux/fs.h>
#include <linux/init.h>
#include <linux/initrd.h>
#include <linux/mm.h>
#include <linux/pagemap.h>
#include <linux/pagevec.h>
#include <linux/string.h>

#include <asm/setup.h>
#include <xen/xen.h>

#include "private.h"

bool khide_free_pages_unerased __ro_after_init;

/* Linux copies an initrd that is not wholly in mapped memory, and frees the original early. */
static bool __init initrd_has_moved(void)
{
	u64 given = (u64)boot_params.ext_ramdisk_image << 32 | boot_params.hdr.ramdisk_image;

	return IS_ENABLED(CONFIG_BLK_DEV_INITRD) && initrd_start && __pa(initrd_start) != given;
}

/*
 * If init_on_free is on from the start, it writes to all memory, and so makes Xen
 * populate all of maxmem. That is worth it only if the boot may have left a copy
 * of some code. A PVH guest has no boot loader to leave one, since with KHide the
 * domain builder refuses GRUB.
 */
bool __init khide_erases_from_boot(void)
{
	return khide_enabled && (!xen_pvh_domain() || initrd_has_moved());
}

/*
 * Otherwise init_on_free is turned on here: after the boot's memory has gone to the
 * page allocator, and before the initrd is unpacked.
 */
static int __init start_erasing(void)
{
	if (khide_enabled && !want_init_on_free() && !page_poisoning_enabled_static()) {
		khide_free_pages_unerased = true;
		static_branch_enable(&init_on_free);
		pr_info("freed memory is zeroed from here on\n");
	}

	return 0;
}
pure_initcall(start_erasing);

static void wait_for_readahead(struct address_space *mapping)
{
	struct folio_batch batch;
	pgoff_t index = 0;

	folio_batch_init(&batch);
	while (filemap_get_folios(mapping, &index, ULONG_MAX, &batch)) {
		for (unsigned int i = 0; i < folio_batch_count(&batch); i++)
			folio_wait_locked_killable(batch.folios[i]);
		folio_batch_release(&batch);
		cond_resched();
	}
}

void khide_evict_file(struct file *file)
{
	if (!khide_enabled || !S_ISREG(file_inode(file)->i_mode))
		return;

	/*
	 * Nothing is cached when a module's file is closed just after finit_module()
	 * has evicted it. Overlayfs, which has its own fadvise, caches elsewhere.
	 */
	if (!file->f_op->fadvise && mapping_empty(file->f_mapping))
		return;

	/*
	 * fadvise skips pages that are locked or dirty, so wait for those first. A
	 * write error is left for whoever calls fsync().
	 */
	wait_for_readahead(file->f_mapping);
	if (!filemap_fdatawrite(file->f_mapping))
		filemap_fdatawait_keep_errors(file->f_mapping);

	vfs_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
}

/* A module also counts while it is compressed or being installed, as in "ext4.ko.xz.dpkg-new". */
static bool names_code(const char *name)
{
	for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
		if (dot[1] == 'k' && dot[2] == 'o' && (!dot[3] || dot[3] == '.'))
			return true;

	return strstarts(name, "vmlinu") || strstarts(name, "initrd") ||
	       strstarts(name, "initramfs");
}

/*
 * This runs whenever root closes a file, so it neither locks nor copies the name.
 * During a rename the name may be garbled, but it still ends with a NUL and RCU
 * keeps it allocated. The sequence count then makes us look again.
 */
static bool is_named_as_code(const struct dentry *dentry)
{
	unsigned int seq;
	bool is_code;

	guard(rcu)();
	do {
		seq = read_seqcount_begin(&dentry->d_seq);
		is_code = names_code(READ_ONCE(dentry->d_name.name));
	} while (read_seqcount_retry(&dentry->d_seq, seq));

	return is_code;
}

/*
 * insmod may unpack a module by itself, and depmod reads all modules. The kernel
 * can then recognize such a file only by its name. Only root can open these files.
 * Another user can cause an eviction through overlayfs, which opens files as root,
 * but could just as well call fadvise().
 */
void khide_file_closing(struct file *file)
{
	if (khide_enabled && S_ISREG(file_inode(file)->i_mode) &&
	    uid_eq(file->f_cred->fsuid, GLOBAL_ROOT_UID) && is_named_as_code(file->f_path.dentry))
		khide_evict_file(file);
}
