/* SPDX-License-Identifier: LGPL-2.1-only */
/* Puts the KASLR loader into the domain builder. */

#include <sys/random.h>

#include "xg_private.h"
#include "xenguest_xenveil.h"
#include "xg_dom_unpacked.h"
#include "kaslr/kaslr.h"
#include "kaslr/obstacles.h"
#include "kaslr/require.h"

#include <xen/arch-x86/hvm/start_info.h>

#define OUT_OF_MEMORY "dom0 is out of memory; free some"
#define UNMAPPABLE    "the guest's memory cannot be mapped; see xl dmesg"
#define UNREADABLE    "the kernel cannot be read, or is empty; check kernel="

/* hvmloader overwrites 4 MiB above its modules, so those must end early. */
#define HVMLOADER_LIMIT (8U << 20)

struct randomizer {
    struct kaslr_image image;
    struct kaslr_memory memory;
    struct kaslr_plan plan;
    uint32_t *order, *scratch;  /* NULL in base mode */
    char release[KASLR_RELEASE_SIZE];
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

static const char *take_over(struct xc_dom_image *dom, const char *release,
                             const struct kaslr_image *image, bool shuffle)
{
    struct randomizer *randomizer = xc_dom_malloc(dom, sizeof(*randomizer));
    enum kaslr_error error;

    if ( !randomizer )
        return OUT_OF_MEMORY;

    *randomizer = (struct randomizer){ .image = *image };
    strcpy(randomizer->release, release);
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

/*
 * Sets @bootable to whether the stock builder accepts the kernel too.  Only a
 * kernel that we @relocate comes from an unpacked copy, which @path may locate.
 */
static enum kaslr_error unpack(struct xc_dom_image *dom, const char *path,
                               struct kaslr_image *image, bool relocate,
                               bool *bootable)
{
    struct kaslr_payload payload;
    enum kaslr_error error, container =
        kaslr_check_bzimage(&payload, dom->kernel_blob, dom->kernel_size);

    if ( container && container != KASLR_NOT_BZIMAGE )
        return container;

    /* A payload may lie about its size.  Some decoders double their buffer. */
    if ( !container )
        xc_dom_kernel_max_size(dom, 2 * (payload.unpacked_size + payload.size));

    /* This leaves the decompressed payload in kernel_blob. */
    *bootable = !(relocate && !container ? xc_dom_parse_unpacked(dom, path)
                                         : xc_dom_parse_image(dom));

    error = kaslr_parse(image, dom->kernel_blob, dom->kernel_size);
    if ( error == KASLR_NOT_LINUX && !container )
        error = KASLR_CORRUPT;
    if ( !error && relocate )
        error = kaslr_check_relocatable(image) ?: container;

    return error;
}

/* The complaint lives as long as @dom. */
static const char *check_demands(struct xc_dom_image *dom,
                                 const struct kaslr_demands *demands,
                                 const struct kaslr_guest *guest,
                                 const struct kaslr_image *image)
{
    char complaint[XENVEIL_COMPLAINT_SIZE];

    if ( kaslr_meets_demands(complaint, demands, guest, image) )
        return NULL;

    return xc_dom_strdup(dom, complaint) ?: OUT_OF_MEMORY;
}

/* @file holds the kernel.  For PVH it is @dom itself. */
static const char *parse(struct xc_dom_image *dom, struct xc_dom_image *file,
                         const char *path, const struct kaslr_guest *guest)
{
    struct kaslr_demands demands;
    struct kaslr_image image;
    char release[KASLR_RELEASE_SIZE];
    enum kaslr_error error;
    const char *complaint;
    bool bootable;

    kaslr_read_release(release, file->kernel_blob, file->kernel_size);
    error = unpack(file, path, &image, guest->kaslr, &bootable);
    if ( error )
        return kaslr_strerror(error);

    complaint =
        xenveil_entry_obstacle(guest->hvm ? XENVEIL_TYPE_HVM : XENVEIL_TYPE_PVH,
                               bootable &&
                               file->parms->phys_entry != UNSET_ADDR32) ?:
        xenveil_kernel_obstacle(image.layers, guest->khide);
    if ( !complaint && guest->integrity )
        complaint = xenveil_integrity_kernel_obstacle(image.layers);
    if ( complaint )
        return complaint;

    kaslr_read_demands(&demands, dom->cmdline ?: "");

    if ( guest->kaslr )
        complaint = take_over(file, release, &image, guest->shuffle);

    return complaint ?: check_demands(dom, &demands, guest, &image);
}

/*
 * If even the entry area and the ramdisk do not fit, the stock builder fails
 * before the kernel is placed, and names no remedy.
 */
static bool has_room_for_entry(const struct xc_dom_image *dom)
{
    uint64_t end = KASLR_ENTRY_ADDRESS + KASLR_ENTRY_SIZE;
    unsigned int i;

    for ( i = 0; i < dom->num_modules; i++ )
    {
        const struct xc_dom_module *module = &dom->modules[i];
        /* The builder unpacks a ramdisk that is in gzip. */
        size_t unzipped = xc_dom_check_gzip(dom->xch, module->blob,
                                            module->size);

        end += ROUNDUP(max(module->size, unzipped), XC_PAGE_SHIFT);
    }

    return end < (uint64_t)dom->target_pages << XC_PAGE_SHIFT;
}

const char *xc_dom_xenveil_parse(struct xc_dom_image *dom, const char *path,
                                 bool kaslr, bool shuffle, bool khide,
                                 bool integrity)
{
    const struct kaslr_guest guest = {
        .kaslr = kaslr, .shuffle = shuffle, .khide = khide,
        .integrity = integrity,
    };

    if ( kaslr && !has_room_for_entry(dom) )
        return kaslr_strerror(KASLR_NO_ROOM);

    return parse(dom, dom, path, &guest);
}

/* Makes a second image, only to run the builder's decompressors on a file. */
static struct xc_dom_image *allocate_file(const struct xc_dom_image *dom)
{
    struct xc_dom_image *file = xc_dom_allocate(dom->xch, dom->cmdline, NULL);

    if ( file )
    {
        file->container_type = dom->container_type;
        memcpy(file->xen_caps, dom->xen_caps, sizeof(file->xen_caps));
    }

    return file;
}

const char *xc_dom_xenveil_check_keyless(struct xc_dom_image *dom,
                                         const char *path, const void *data,
                                         size_t size, const char *cmdline,
                                         bool pv)
{
    const struct kaslr_guest guest = { .pv = pv, .hvm = dom->device_model };
    struct kaslr_demands demands;
    struct kaslr_image image;
    struct xc_dom_image *file;
    enum kaslr_error error;
    const char *complaint;
    bool bootable;

    kaslr_read_demands(&demands, cmdline ?: "");
    if ( !demands.any )
        return NULL;

    file = allocate_file(dom);
    if ( !file )
        return OUT_OF_MEMORY;

    if ( path ? xc_dom_kernel_file(file, path)
              : xc_dom_kernel_mem(file, data, size) )
        complaint = UNREADABLE;
    else if ( (error = unpack(file, NULL, &image, false, &bootable)) )
        complaint = kaslr_strerror(error);
    else
        complaint = check_demands(dom, &demands, &guest, &image);

    xc_dom_release(file);

    return complaint;
}

/* hvmloader may take the pages for its tables from the end of a RAM range. */
static uint64_t firmware_margin(const struct xc_dom_image *dom)
{
    return !dom->device_model ? 0 : KASLR_ALIGN + dom->acpi_modules[0].length +
                                    dom->smbios_module.length;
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
        uint64_t margin = min(size, firmware_margin(dom));

        if ( dom->e820[i].type != E820_RAM )
            continue;

        memory->ram[memory->nr_ram++] =
            (struct kaslr_range){ start, start + size - margin };
        left -= size;
    }

    return kaslr_reserve(memory, 0,
                         (uint64_t)dom->pfn_alloc_end << XC_PAGE_SHIFT);
}

static const char *load_kernel(struct xc_dom_image *dom,
                               struct randomizer *randomizer,
                               struct xc_dom_seg *entry_area)
{
    const struct kaslr_image *image = &randomizer->image;
    const struct kaslr_plan *plan = randomizer->order ? &randomizer->plan
                                                      : NULL;
    size_t size = ROUNDUP(kaslr_image_size(image), XC_PAGE_SHIFT);
    uint8_t seed[KASLR_SEED_SIZE];
    struct kaslr_layout layout;
    enum kaslr_error error;
    void *kernel, *entry;

    if ( getentropy(seed, sizeof(seed)) )
        return "dom0 has no random numbers to give; check its getrandom()";

    error = describe_memory(dom, &randomizer->memory) ?:
            kaslr_place(&layout, image, &randomizer->memory, seed);
    if ( error )
        return kaslr_strerror(error);

    /* xc_dom_pfn_to_ptr() would log the kernel's secret address. */
    entry = xc_dom_seg_to_ptr(dom, entry_area);
    kernel = !entry ? NULL :
             xc_map_foreign_range(dom->xch, dom->guest_domid, size,
                                  PROT_READ | PROT_WRITE,
                                  layout.physical_address >> XC_PAGE_SHIFT);
    if ( !kernel )
        return UNMAPPABLE;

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
    kaslr_format_record(randomizer->record, randomizer->release, image, &layout,
                        plan, seed);

    return NULL;
}

const char *xc_dom_kaslr_load(struct xc_dom_image *dom, const char **record)
{
    struct randomizer *randomizer = dom->private_loader;

    *record = randomizer->record;

    return load_kernel(dom, randomizer, &dom->kernel_seg);
}

void xc_dom_kaslr_use_firmware(struct xc_dom_image *dom)
{
    /* The cast is safe, as the builder only reads the firmware. */
    dom->system_firmware_module.data = (uint8_t *)kaslr_firmware;
    dom->system_firmware_module.length = KASLR_FIRMWARE_SIZE;
}

/* An HVM guest has this at KASLR_START_INFO, and its ramdisk behind it. */
struct start_area {
    struct hvm_start_info info;
    struct hvm_modlist_entry ramdisk;
    struct hvm_memmap_table_entry memmap[KASLR_START_MEMMAP_MAX];
    char cmdline[];
};

#define START_FIELD(name) (KASLR_START_INFO + offsetof(struct start_area, name))

/* Gives the entry stub what the builder gives it in a PVH guest. */
static const char *lay_out_hvm(struct xc_dom_image *dom, const char *ramdisk,
                               struct xc_dom_seg *entry_area)
{
    const char *cmdline = dom->cmdline ?: "";
    size_t ramdisk_size = 0, start_size =
        ROUNDUP(sizeof(struct start_area) + strlen(cmdline) + 1, XC_PAGE_SHIFT);
    const void *contents = NULL;
    struct start_area *start;
    struct xc_dom_seg seg;

    if ( dom->virt_alloc_end > HVMLOADER_LIMIT )
        return "the firmware and its tables exceed 7 MiB; use a smaller "
               "acpi_firmware or smbios_firmware";

    if ( ramdisk && *ramdisk &&
         !(contents = xc_dom_malloc_filemap(dom, ramdisk, &ramdisk_size,
                                            dom->max_module_size)) )
        return "the ramdisk cannot be read, is empty or exceeds 1 GiB; check "
               "ramdisk=";

    if ( KASLR_START_INFO + start_size + ramdisk_size + firmware_margin(dom) >
         min_t(uint64_t, dom->lowmem_end, dom->target_pages << XC_PAGE_SHIFT) )
        return kaslr_strerror(KASLR_NO_ROOM);

    if ( xc_dom_alloc_segment(dom, entry_area, "entry area",
                              KASLR_ENTRY_ADDRESS, KASLR_ENTRY_SIZE) ||
         xc_dom_alloc_segment(dom, &seg, "start area", KASLR_START_INFO,
                              start_size + ramdisk_size) ||
         !(start = xc_dom_seg_to_ptr(dom, &seg)) )
        return UNMAPPABLE;

    start->info = (struct hvm_start_info){
        .magic = XEN_HVM_START_MAGIC_VALUE,
        .version = 1,
        .nr_modules = !!contents,
        .modlist_paddr = START_FIELD(ramdisk),
        .cmdline_paddr = START_FIELD(cmdline),
        .memmap_paddr = START_FIELD(memmap),
    };
    start->ramdisk.paddr = KASLR_START_INFO + start_size;
    start->ramdisk.size = ramdisk_size;
    strcpy(start->cmdline, cmdline);
    if ( contents )
        memcpy((uint8_t *)start + start_size, contents, ramdisk_size);

    return NULL;
}

const char *xc_dom_kaslr_load_hvm(struct xc_dom_image *dom, const char *kernel,
                                  const char *ramdisk, bool shuffle, bool khide,
                                  bool integrity, const char **record)
{
    const struct kaslr_guest guest = {
        .hvm = true, .kaslr = true, .shuffle = shuffle, .khide = khide,
        .integrity = integrity,
    };
    struct xc_dom_image *file = allocate_file(dom);
    struct xc_dom_seg entry_area;
    const char *complaint;

    if ( !file )
        return OUT_OF_MEMORY;

    if ( xc_dom_kernel_file(file, kernel) )
        complaint = UNREADABLE;
    else
        complaint = parse(dom, file, kernel, &guest) ?:
                    lay_out_hvm(dom, ramdisk, &entry_area) ?:
                    load_kernel(dom, file->private_loader, &entry_area);

    if ( !complaint )
    {
        const struct randomizer *randomizer = file->private_loader;

        *record = xc_dom_strdup(dom, randomizer->record);
        complaint = *record ? NULL : OUT_OF_MEMORY;
    }

    xc_dom_release(file);

    return complaint;
}
