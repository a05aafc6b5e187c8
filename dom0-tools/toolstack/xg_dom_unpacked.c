/* SPDX-License-Identifier: LGPL-2.1-only */

#include "xg_private.h"
#include "xg_dom_unpacked.h"
#include "xg_unpacked_store.h"
#include "kaslr/kaslr.h"

#define CACHE           "/var/cache/xenveil/kernels"
#define PACKAGED        "/usr/lib/xenveil/kernels/"
#define MAX_ENTRIES     8
#define MAX_BYTES       (512ULL << 20)
#define MAX_ENTRY_BYTES (192ULL << 20)
#define KEEP_FREE       (256ULL << 20)

static void warn(void *context, const char *message)
{
    xc_interface *xch = context;

    xc_report(xch, xch->error_handler, XTL_WARN, 0, "xenveil: %s", message);
}

/* The mapping lives as long as @dom. */
static bool adopt(struct xc_dom_image *dom, const struct unpacked_copy *copy)
{
    struct xc_dom_mem *block = malloc(sizeof(*block));

    if ( !block )
    {
        munmap(copy->file, copy->file_size);
        return false;
    }

    *block = (struct xc_dom_mem){
        .next = dom->memblocks, .type = XC_DOM_MEM_TYPE_MMAP,
        .ptr = copy->file, .len = copy->file_size,
    };
    dom->memblocks = block;
    dom->kernel_blob = copy->payload;
    dom->kernel_size = copy->payload_size;

    return true;
}

/* The builder would decompress a payload again if it looked like a bzImage. */
static bool is_plain_kernel(const void *payload, size_t size)
{
    struct kaslr_payload inner;
    struct kaslr_image image;

    return kaslr_check_bzimage(&inner, payload, size) == KASLR_NOT_BZIMAGE &&
           !kaslr_parse(&image, payload, size) &&
           !kaslr_check_relocatable(&image);
}

int xc_dom_parse_unpacked(struct xc_dom_image *dom, const char *path)
{
    const struct unpacked_store store = {
        CACHE, PACKAGED, MAX_ENTRIES, MAX_BYTES, MAX_ENTRY_BYTES, KEEP_FREE,
        warn, dom->xch
    };
    struct unpacked_source source = { dom->kernel_blob, dom->kernel_size };
    struct unpacked_copy copy;
    void *bytes;
    int rc;

    if ( unpacked_find(&store, &source, path, &copy) && adopt(dom, &copy) )
        return xc_dom_parse_image(dom);

    /*
     * The bzImage is a shared mapping.  Whoever may write to its file could
     * have one kernel decompressed, and then stored as the copy of another.
     */
    bytes = source.size < MAX_ENTRY_BYTES ? malloc(source.size) : NULL;
    if ( !bytes || xc_dom_register_external(dom, bytes, source.size) )
    {
        free(bytes);
        return xc_dom_parse_image(dom);
    }

    dom->kernel_blob = memcpy(bytes, source.bytes, source.size);
    source = (struct unpacked_source){ bytes, source.size };

    rc = xc_dom_parse_image(dom);
    if ( !rc && is_plain_kernel(dom->kernel_blob, dom->kernel_size) )
        unpacked_keep(&store, &source, dom->kernel_blob, dom->kernel_size);

    return rc;
}
