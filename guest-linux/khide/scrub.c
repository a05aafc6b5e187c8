// SPDX-License-Identifier: GPL-2.0-only
/* A module's file holds the same bytes as its hidden code. Erase its copies. */

#include <linux/fs.h>
#include <linux/highmem.h>
#include <linux/pagemap.h>
#include <linux/pagevec.h>
#include <linux/shmem_fs.h>
#include <linux/slab.h>
#include <linux/swap.h>
#include <linux/vmalloc.h>

#include "private.h"

/* In address_space.flags: erase the contents when the file is deleted. */
#define AS_KHIDE_SCRUB	31
static_assert(!(BIT(AS_KHIDE_SCRUB) & AS_FOLIO_ORDER_MASK));

/* Can the folio be wiped without anybody seeing it? */
typedef bool (*claim_t)(struct address_space *mapping, struct folio *folio);

static bool evict_clean(struct address_space *mapping, struct folio *folio)
{
	return !folio_test_dirty(folio) && !folio_test_writeback(folio) &&
	       !folio_mapped(folio) && filemap_release_folio(folio, GFP_KERNEL) &&
	       remove_mapping(mapping, folio);
}

/* A pipe may hold on to pages of a deleted file. */
static bool is_unused(struct address_space *mapping, struct folio *folio)
{
	return folio_ref_count(folio) == folio_nr_pages(folio) + 1;
}

static void scrub(struct address_space *mapping, claim_t claim)
{
	struct folio_batch batch;
	pgoff_t index = 0;

	/* Per-CPU batches hold references, which would look like users. */
	lru_add_drain_all();

	folio_batch_init(&batch);
	while (filemap_get_folios(mapping, &index, ULONG_MAX, &batch)) {
		for (unsigned int i = 0; i < folio_batch_count(&batch); i++) {
			struct folio *folio = batch.folios[i];

			folio_lock(folio);
			if (folio->mapping == mapping && claim(mapping, folio))
				folio_zero_range(folio, 0, folio_size(folio));
			folio_unlock(folio);
		}
		folio_batch_release(&batch);
		cond_resched();
	}
}

void khide_scrub_module_file(struct file *file)
{
	struct address_space *mapping = d_real_inode(file_dentry(file))->i_mapping;

	if (!khide_enabled)
		return;

	/* In an initramfs the page cache is the file, until switch_root deletes it. */
	if (shmem_mapping(mapping) || mapping->a_ops == &ram_aops)
		set_bit(AS_KHIDE_SCRUB, &mapping->flags);
	else
		scrub(mapping, evict_clean);
}

void khide_scrub_inode(struct inode *inode)
{
	if (test_bit(AS_KHIDE_SCRUB, &inode->i_data.flags))
		scrub(&inode->i_data, is_unused);
}

/* For the windows of the decompressors, which hold the end of the initrd. */
void khide_scrub_buffer(void *buffer)
{
	if (khide_enabled && buffer)
		memzero_explicit(buffer, is_vmalloc_addr(buffer) ?
				 get_vm_area_size(find_vm_area(buffer)) : ksize(buffer));
}
