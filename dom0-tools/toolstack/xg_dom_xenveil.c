/* SPDX-License-Identifier: LGPL-2.1-only */
/* Puts the KASLR loader into the domain builder. */

#include <sys/random.h>

#include "xg_private.h"
#include "xenguest_xenveil.h"
#include "kaslr/kaslr.h"
#include "kaslr/xenveil-note.h"

#define OUT_OF_MEMORY "dom0 is out of memory; free some"

struct randomizer {
    struct kaslr_image image;
    struct kaslr_memory memory;
    struct kaslr_plan plan;
    uint32_t *order, *scratch;  /* NULL in base mode */
    char record[KASLR_RECORD_SIZE];
};

/*
 * To the rest of the builder the entry area is the kernel.  The real one is
 * placed last, in whatever the ramdisk and the start info have left.
 */
static elf_errorstatus load_nothing_yet(struct xc_dom_image *dom)
{
    return 0;
}

static struct xc_dom_loader kaslr_loader = {
    .name = "Linux with KASLR",
    .loader = load_nothing_yet,
};

static const char *take_over(struct xc_dom_image *dom,
                             const struct kaslr_image *image, bool shuffle)
{
    struct randomizer *randomizer = xc_dom_malloc(dom, sizeof(*randomizer));
    enum kaslr_error error;

    if ( !randomizer )
        return OUT_OF_MEMORY;

    *randomizer = (struct randomizer){ .image = *image };
    error = kaslr_apply_cmdline(&randomizer->memory, dom->cmdline ?: "");
    if ( !error && shuffle )
        error = kaslr_parse_plan(&randomizer->plan, image);
    if ( error )
        return kaslr_strerror(error);

    if ( shuffle )
    {
        const struct kaslr_plan *plan = &randomizer->plan;
        size_t words = plan->nr_units + kaslr_scratch_words(plan);

        randomizer->order = xc_dom_malloc(dom, words * sizeof(uint32_t));
        if ( !randomizer->order )
            return OUT_OF_MEMORY;
        randomizer->scratch = randomizer->order + plan->nr_units;
    }

    dom->kernel_loader = &kaslr_loader;
    dom->private_loader = randomizer;
    dom->kernel_seg.vstart = KASLR_ENTRY_ADDRESS;
    dom->kernel_seg.vend = KASLR_ENTRY_ADDRESS + KASLR_ENTRY_SIZE;
    dom->parms->phys_entry = KASLR_ENTRY_ADDRESS;

    return NULL;
}

const char *xc_dom_xenveil_parse(struct xc_dom_image *dom, bool kaslr,
                                 bool shuffle, bool khide)
{
    struct kaslr_payload payload;
    enum kaslr_error error, container =
        kaslr_check_bzimage(&payload, dom->kernel_blob, dom->kernel_size);
    struct kaslr_image image;
    bool bootable;

    if ( container && container != KASLR_NOT_BZIMAGE )
        return kaslr_strerror(container);

    /* Against a payload that lies.  Some decoders double their buffer. */
    if ( !container )
        xc_dom_kernel_max_size(dom, 2 * (payload.unpacked_size + payload.size));

    /* This leaves the decompressed payload in kernel_blob. */
    bootable = !xc_dom_parse_image(dom);

    error = kaslr_parse(&image, dom->kernel_blob, dom->kernel_size);
    if ( error == KASLR_NOT_LINUX && !container )
        error = KASLR_CORRUPT;
    if ( !error && kaslr )
        error = kaslr_check_relocatable(&image) ?: container;
    if ( error )
        return kaslr_strerror(error);

    if ( !bootable || dom->parms->phys_entry == UNSET_ADDR32 )
        return "the kernel cannot boot as a PVH guest; use one built with "
               "CONFIG_XEN_PVH=y";

    if ( khide && !(image.layers & XENVEIL_LAYER_KHIDE) )
        return "the kernel does not support KHide; boot xenveil's guest "
               "kernel (CONFIG_XENVEIL_KHIDE=y), or set khide = 0";

    return kaslr ? take_over(dom, &image, shuffle) : NULL;
}

/* With maxmem above memory, only the first target_pages count as populated. */
static enum kaslr_error describe_memory(const struct xc_dom_image *dom,
                                        struct kaslr_memory *memory)
{
    uint64_t left = (uint64_t)dom->target_pages << XC_PAGE_SHIFT;
    unsigned int i;

    for ( i = 0; i < dom->e820_entries && memory->nr_ram < KASLR_MAX_RANGES;
          i++ )
    {
        uint64_t start = dom->e820[i].addr;
        uint64_t size = min_t(uint64_t, dom->e820[i].size, left);

        if ( dom->e820[i].type != E820_RAM )
            continue;

        memory->ram[memory->nr_ram++] =
            (struct kaslr_range){ start, start + size };
        left -= size;
    }

    return kaslr_reserve(memory, 0,
                         (uint64_t)dom->pfn_alloc_end << XC_PAGE_SHIFT);
}

static const char *load_kernel(struct xc_dom_image *dom,
                               const uint8_t seed[KASLR_SEED_SIZE])
{
    struct randomizer *randomizer = dom->private_loader;
    const struct kaslr_image *image = &randomizer->image;
    const struct kaslr_plan *plan = randomizer->order ? &randomizer->plan
                                                      : NULL;
    size_t size = ROUNDUP(kaslr_image_size(image), XC_PAGE_SHIFT);
    struct kaslr_layout layout;
    enum kaslr_error error;
    void *kernel, *entry;

    error = describe_memory(dom, &randomizer->memory) ?:
            kaslr_place(&layout, image, &randomizer->memory, seed);
    if ( error )
        return kaslr_strerror(error);

    /* Not through xc_dom_pfn_to_ptr(), which would log the address. */
    entry = xc_dom_seg_to_ptr(dom, &dom->kernel_seg);
    kernel = !entry ? NULL :
             xc_map_foreign_range(dom->xch, dom->guest_domid, size,
                                  PROT_READ | PROT_WRITE,
                                  layout.physical_address >> XC_PAGE_SHIFT);
    if ( !kernel )
        return "the guest's memory cannot be mapped; see xl dmesg";

    if ( plan )
    {
        kaslr_draw_order(randomizer->order, plan->nr_units, seed);
        error = kaslr_load_shuffled(kernel, image, layout.virtual_offset, plan,
                                    randomizer->order, randomizer->scratch);
    }
    else
        error = kaslr_load(kernel, image, layout.virtual_offset);

    munmap(kernel, size);
    if ( error )
        return kaslr_strerror(error);

    kaslr_build_entry(entry, image, &layout);
    kaslr_format_record(randomizer->record, image, &layout, plan, seed);

    return NULL;
}

const char *xc_dom_kaslr_load(struct xc_dom_image *dom, const char **record)
{
    const struct randomizer *randomizer = dom->private_loader;
    uint8_t seed[KASLR_SEED_SIZE];

    if ( getentropy(seed, sizeof(seed)) )
        return "dom0 has no random numbers to give; check its getrandom()";

    *record = randomizer->record;

    return load_kernel(dom, seed);
}
