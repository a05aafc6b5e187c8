// SPDX-License-Identifier: GPL-2.0-only
/*
 * A misbehaving guest: seeded random KHide calls, mixed with calls that pull
 * frames from under them. What could succeed is aimed at a pool of pages that
 * this guest never uses again, so that it lives to report.
 */

#include <linux/prandom.h>
#include <linux/sched.h>

#include "probe.h"

#define POOL_ORDER	10
#define POOL_PAGES	(1U << POOL_ORDER)
#define HOT_PAGES	24
#define MAX_LIST	8

enum { SUCCEEDED, FAILED, HIDDEN, PATCHED, WRITTEN, FOREIGN_SUCCEEDED, NR_COUNTS };

struct fuzzer {
	struct rnd_state random;
	struct xen_khide_site sites[MAX_LIST];
	struct xen_khide_data data[MAX_LIST];
	struct xen_khide_patch patches[MAX_LIST];
	u32 counts[NR_COUNTS];
};

static unsigned long pool;
static DEFINE_MUTEX(setup_lock);

static u32 below(struct fuzzer *f, u32 limit)
{
	return prandom_u32_state(&f->random) % limit;
}

static u64 any(struct fuzzer *f)
{
	u64 value;

	prandom_bytes_state(&f->random, &value, sizeof(value));
	return below(f, 2) ? value >> below(f, 64) : ~(u64)below(f, 4);
}

/* Values are mostly sensible, because otherwise no call would get past Xen's first check. */
static u64 mostly(struct fuzzer *f, u64 sensible)
{
	return below(f, 12) ? sensible : any(f);
}

static u64 pool_gfn(struct fuzzer *f)
{
	return pool + below(f, below(f, 8) ? HOT_PAGES : POOL_PAGES / 2);
}

static u64 some_gfn(struct fuzzer *f)
{
	switch (below(f, 16)) {
	case 0:		/* sealed */
		return gfn_of((unsigned long)schedule);
	case 1:		/* another domain's */
		return foreign_gfn;
	case 2:		/* the APIC */
		return 0xfee00;
	case 3:		/* unmapped */
		return any(f) | BIT_ULL(24);
	default:
		return pool_gfn(f);
	}
}

static u64 some_buffer(struct fuzzer *f, void *sensible)
{
	switch (below(f, 24)) {
	case 0:
		return any(f) & ~BIT_ULL(63) & ~BIT_ULL(46);
	case 1:
		return (unsigned long)__va(PFN_PHYS(pool_gfn(f)));
	default:
		return (unsigned long)sensible;
	}
}

/* Sites have few offsets, so that random patches hit them. The last one crosses a page boundary. */
static u32 site_offset(unsigned int index)
{
	return index < MAX_LIST - 1 ? index * 16 : PAGE_SIZE - 2;
}

static void make_hide(struct fuzzer *f, struct xen_khide_hide *hide)
{
	static const u32 kinds[] = { XEN_KHIDE_constant, XEN_KHIDE_generated, XEN_KHIDE_generated };
	u32 kind = below(f, 3) ? 0 : kinds[below(f, ARRAY_SIZE(kinds))];
	u64 gfn = some_gfn(f);

	for (int i = 0; i < MAX_LIST; i++) {
		f->sites[i] = (struct xen_khide_site) {
			below(f, 8) ? site_offset(i) : mostly(f, site_offset(i)), 1 + below(f, 4),
		};
		f->data[i] = (struct xen_khide_data) { mostly(f, 512 + i * 256), mostly(f, 8) };
	}

	*hide = (struct xen_khide_hide) {
		.extent = {
			.gfn = gfn,
			.prev_gfn = mostly(f, gfn - 1),
			.next_gfn = mostly(f, gfn + 1),
			.nr_pages = below(f, 256) ? 1 + below(f, 2) : mostly(f, below(f, 520)),
			.flags = mostly(f, XEN_KHIDE_transient | kind),
			.nr_sites = mostly(f, kind ? 0 : below(f, 2) ? MAX_LIST : below(f, MAX_LIST)),
			.nr_data = mostly(f, kind ? 0 : below(f, 3)),
		},
		.sites = some_buffer(f, f->sites),
		.data = some_buffer(f, f->data),
	};
}

static void make_patches(struct fuzzer *f, struct xen_khide_patches *patches)
{
	for (int i = 0; i < MAX_LIST; i++)
		f->patches[i] = (struct xen_khide_patch) {
			PFN_PHYS(pool_gfn(f)) + site_offset(below(f, MAX_LIST)),
			mostly(f, 1 + below(f, below(f, 4) ? 2 : 4)), mostly(f, 0),
		};

	patches->done = 0;
	patches->patches = some_buffer(f, f->patches);
	patches->nr = below(f, 12) ? below(f, MAX_LIST) : any(f) | (2 * XEN_KHIDE_MAX_PATCHES);
}

static void make_write(struct fuzzer *f, struct xen_khide_write *write)
{
	*write = (struct xen_khide_write) {
		.gpa = PFN_PHYS(some_gfn(f)) + below(f, PAGE_SIZE),
		.next_gfn = some_gfn(f),
		.bytes = below(f, 4) ? some_buffer(f, __va(PFN_PHYS(pool + POOL_PAGES - 1))) : 0,
		.size = mostly(f, below(f, XEN_KHIDE_MAX_WRITE + 2)),
		.pad = mostly(f, 0),
	};
}

static void call_khide(struct fuzzer *f)
{
	static const u16 commands[] = {
		XEN_KHIDE_hide, XEN_KHIDE_hide, XEN_KHIDE_hide, XEN_KHIDE_hide,
		XEN_KHIDE_patch, XEN_KHIDE_patch, XEN_KHIDE_patch,
		XEN_KHIDE_release, XEN_KHIDE_release, XEN_KHIDE_release,
		XEN_KHIDE_status, XEN_KHIDE_seal, XEN_KHIDE_report,
		XEN_KHIDE_host, XEN_KHIDE_enable, XEN_KHIDE_export,
		XEN_KHIDE_write, XEN_KHIDE_write, XEN_KHIDE_write, XEN_KHIDE_integrity,
		XEN_KHIDE_host_integrity, XEN_KHIDE_enable_integrity,
	};
	struct xen_khide_op op;
	bool foreign = !below(f, 10);
	int err;

	prandom_bytes_state(&f->random, &op, sizeof(op));
	op.version = mostly(f, XEN_KHIDE_VERSION);
	op.cmd = mostly(f, commands[below(f, ARRAY_SIZE(commands))]);
	op.domid = foreign ? below(f, domid + 2) : DOMID_SELF;
	op.pad = mostly(f, 0);

	if (op.cmd == XEN_KHIDE_hide)
		make_hide(f, &op.u.hide);
	else if (op.cmd == XEN_KHIDE_patch)
		make_patches(f, &op.u.patches);
	else if (op.cmd == XEN_KHIDE_write)
		make_write(f, &op.u.write);
	else
		op.u.value = some_gfn(f);

	err = HYPERVISOR_hvm_op(HVMOP_khide, (void *)some_buffer(f, &op));

	f->counts[err ? FAILED : SUCCEEDED]++;
	f->counts[HIDDEN] += !err && op.cmd == XEN_KHIDE_hide;
	f->counts[PATCHED] += op.cmd == XEN_KHIDE_patch ? op.u.patches.done : 0;
	f->counts[WRITTEN] += !err && op.cmd == XEN_KHIDE_write;
	f->counts[FOREIGN_SUCCEEDED] += !err && foreign && op.domid != domid;
}

static void disturb_frames(struct fuzzer *f)
{
	unsigned int order = below(f, 200) ? 0 : 9;
	u64 gfn = ALIGN_DOWN(pool_gfn(f), 1ULL << order);

	switch (below(f, 8)) {
	case 0:
		reservation(XENMEM_decrease_reservation, gfn, order);
		break;
	case 1:
		exchange_frame(gfn);
		break;
	case 2:
		move_frame(gfn, pool_gfn(f));
		break;
	case 3:
		READ_ONCE(*(u64 *)__va(PFN_PHYS(gfn)));
		break;
	default:
		/*
		 * Populating over a frame that is still there would use up the domain's headroom.
		 */
		if (reservation(XENMEM_decrease_reservation, gfn, order) ||
		    READ_ONCE(*(u64 *)__va(PFN_PHYS(gfn))) == ~0ULL || !below(f, 100))
			reservation(XENMEM_populate_physmap, gfn, order);
	}
}

static int set_up(void)
{
	struct page *pages;

	guard(mutex)(&setup_lock);
	if (!foreign_gfn)
		return -ENXIO;
	if (pool)
		return 0;

	pages = alloc_pages(GFP_KERNEL | __GFP_ZERO, POOL_ORDER);
	if (!pages)
		return -ENOMEM;

	pool = page_to_pfn(pages);
	return 0;
}

/* The argument is the seed << 32 | the number of KHide calls. Returns the counts. */
int probe_fuzz(unsigned long arg, u8 *result)
{
	struct fuzzer f = {};
	int err = set_up();

	if (err)
		return err;

	prandom_seed_state(&f.random, arg >> 32);
	for (u32 i = 0; i < (u32)arg; i++) {
		call_khide(&f);
		if (!below(&f, 4))
			disturb_frames(&f);
		cond_resched();
	}

	memcpy(result, f.counts, sizeof(f.counts));
	return sizeof(f.counts);
}
