// SPDX-License-Identifier: GPL-2.0-only
/*
 * A window puts some frames at a random address. It is opened, closed, flushed on
 * each CPU, and released. Only then can anything else get its address.
 */

#include <linux/bitmap.h>

#include "private.h"

int adelie_init_window(struct adelie_window *window, unsigned int nr_pages, bool near)
{
	window->nr_pages = nr_pages;
	window->near = near;
	window->cached = bitmap_zalloc(nr_pages, GFP_KERNEL);
	if (!window->cached)
		return -ENOMEM;

	return near ? adelie_prepare_near() : adelie_init_far(window);
}

/* Only a near window can fail to open. */
int adelie_open_window(struct adelie_window *window, const pte_t *ptes)
{
	int err = 0;

	if (window->near)
		err = adelie_open_near(window, ptes);
	else
		adelie_open_far(window, ptes);

	window->is_open = !err;
	return err;
}

void adelie_close_window(struct adelie_window *window)
{
	if (!window->is_open)
		return;

	window->is_open = false;
	if (window->near)
		adelie_close_near(window);
	else
		adelie_close_far(window);
}

/* Flushes from this CPU's TLB what was at the window's address before it was opened or closed. */
void adelie_flush_window(const struct adelie_window *window)
{
	unsigned int page;

	if (window->tables_cached)
		adelie_flush_far_tables(window);
	for_each_set_bit(page, window->cached, window->nr_pages)
		adelie_flush_page(window->address + page * PAGE_SIZE);
}

/* Call this when each CPU has flushed the window. */
void adelie_window_is_flushed(struct adelie_window *window)
{
	window->tables_cached = false;
	if (window->cached)
		bitmap_zero(window->cached, window->nr_pages);
}

/* The window must be closed and flushed. */
void adelie_release_window(struct adelie_window *window)
{
	if (!window->address)
		return;

	if (window->near)
		adelie_release_near(window);
	else
		adelie_release_far(window);

	adelie_window_is_flushed(window);
	window->address = 0;
}

/* The window must be closed and flushed, or never have been opened. */
void adelie_free_window(struct adelie_window *window)
{
	adelie_release_window(window);
	adelie_free_far(window);
	bitmap_free(window->cached);
	*window = (struct adelie_window) {};
}
