// SPDX-License-Identifier: GPL-2.0-only
/* Keeps the data that Linux reads out of a JIT image, now that the image is hidden. */

#include <linux/execmem.h>
#include <linux/filter.h>
#include <linux/set_memory.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <linux/xarray.h>

#include "../khide/private.h"

struct image_data {
	u32 size;
	struct exception_table_entry *extable;
};

static DEFINE_XARRAY(images);

static unsigned long index_of(const struct bpf_binary_header *image)
{
	return (unsigned long)image / BPF_IMAGE_ALIGNMENT;
}

int khide_add_image(const struct bpf_binary_header *image, u32 size)
{
	struct image_data *data;
	int err;

	if (!khide_integrity)
		return 0;

	data = kzalloc(sizeof(*data), GFP_KERNEL);
	if (!data)
		return -ENOMEM;

	data->size = size;
	err = xa_insert(&images, index_of(image), data, GFP_KERNEL);
	if (err)
		kfree(data);

	return err;
}

/* @draft is the writable buffer from which @image is about to be filled. */
int khide_copy_extable(struct bpf_prog *prog, const struct bpf_binary_header *image,
		       const struct bpf_binary_header *draft)
{
	const struct exception_table_entry *drafted;
	size_t size = prog->aux->num_exentries * sizeof(*drafted);
	struct image_data *data;
	long distance;

	if (!khide_integrity || !size)
		return 0;

	/* The entries hold 32-bit offsets to the code, so they must stay in the module area. */
	data = xa_load(&images, index_of(image));
	data->extable = execmem_alloc(EXECMEM_MODULE_DATA, size);
	if (!data->extable)
		return -ENOMEM;

	drafted = (void *)draft + ((void *)prog->aux->extable - (void *)image);
	distance = (void *)prog->aux->extable - (void *)data->extable;
	for (unsigned int i = 0; i < prog->aux->num_exentries; i++) {
		data->extable[i] = drafted[i];
		data->extable[i].insn += distance;
	}
	prog->aux->extable = data->extable;

	return set_memory_ro((unsigned long)data->extable, PFN_UP(size));
}

/* Returns the image's size. */
u32 khide_remove_image(const struct bpf_binary_header *image)
{
	struct image_data *data = xa_erase(&images, index_of(image));
	u32 size = data->size;

	execmem_free(data->extable);
	kfree(data);

	return size;
}

/* Users can then fill half of the JIT's room. bpf_jit_limit does not bind root. */
void khide_limit_jit(void)
{
	bpf_jit_limit = min_t(long, bpf_jit_limit, khide_room_for_jit() / 2);
}
