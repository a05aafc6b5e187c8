/* SPDX-License-Identifier: GPL-2.0-only */
/* KHide's policy against a model that paints every byte. */

#include "check.h"
#include "policy.h"

#define PAGES 3
#define LIST  12
#define SITES_PER_CHUNK (KHIDE_CHUNK_SIZE / sizeof(struct xen_khide_site))

static unsigned int size_of(const struct xen_khide_site *site)
{
    return site->kind == XEN_KHIDE_SITE_jump2 ? 2 : 5;
}

static uint32_t rarely(uint32_t sensible)
{
    return below(40) ? sensible : awkward();
}

static struct xen_khide_site some_site(uint32_t offset)
{
    uint32_t kind = rarely(1 + below(4));

    return (struct xen_khide_site){
        offset, kind, rarely(kind <= 2 ? below(260) - 128 : 0),
    };
}

static bool model_site(const struct xen_khide_site *site)
{
    switch ( site->kind )
    {
    case XEN_KHIDE_SITE_jump2:
        return site->distance >= -126 && site->distance <= 129;
    case XEN_KHIDE_SITE_jump5:
        return site->distance >= INT32_MIN + 5;
    default:
        return (site->kind == 3 || site->kind == 4) && !site->distance;
    }
}

/* Marks sites with 1 and data with 2.  Returns the bytes of data, or -1. */
static int model(const struct xen_khide_extent *extent,
                 const struct xen_khide_site *sites,
                 const struct xen_khide_data *data, uint8_t *map)
{
    uint64_t size = extent->nr_pages * KHIDE_PAGE_SIZE;
    int bytes = 0;

    for ( unsigned int i = 0; i < extent->nr_sites; i++ )
    {
        if ( !model_site(&sites[i]) || sites[i].offset >= size ||
             (i && sites[i].offset < sites[i - 1].offset) )
            return -1;
        for ( unsigned int b = 0; b < size_of(&sites[i]); b++ )
            if ( map[sites[i].offset + b]++ )
                return -1;
    }

    for ( unsigned int i = 0; i < extent->nr_data; i++ )
    {
        if ( !data[i].size || (uint64_t)data[i].offset + data[i].size > size ||
             (i && data[i].offset < data[i - 1].offset) )
            return -1;
        for ( unsigned int b = 0; b < data[i].size; b++, bytes++ )
            if ( (map[data[i].offset + b] += 2) != 2 )
                return -1;
    }

    return (map[size] && extent->next_gfn == XEN_KHIDE_NO_GFN) ||
           bytes > XEN_KHIDE_MAX_DATA_BYTES ? -1 : bytes;
}

/* Each chunk is a block of its own, so that ASan sees a step over its end. */
static void many_sites(void)
{
    struct xen_khide_extent extent = {
        .nr_pages = PAGES, .nr_sites = 2 + below(4 * SITES_PER_CHUNK),
    };
    struct xen_khide_site *chunks[5] = {};
    unsigned int nr = extent.nr_sites, some = 1 + below(nr - 1);

    for ( unsigned int i = 0; i < nr; i++ )
    {
        if ( i % SITES_PER_CHUNK == 0 )
            chunks[i / SITES_PER_CHUNK] =
                calloc(nr - i < SITES_PER_CHUNK ? nr - i : SITES_PER_CHUNK,
                       sizeof(**chunks));
        chunks[i / SITES_PER_CHUNK][i % SITES_PER_CHUNK] =
            (struct xen_khide_site){ 8 * i, XEN_KHIDE_SITE_call, 0 };
    }

    CHECK(!khide_check_contents(&extent, chunks, NULL));
    CHECK(khide_find_site(chunks, nr, 8 * some)->offset == 8 * some);
    CHECK(!khide_find_site(chunks, nr, 8 * some + 1));
    CHECK(!khide_find_site(chunks, nr, 8 * nr));

    chunks[some / SITES_PER_CHUNK][some % SITES_PER_CHUNK].offset -= 4;
    CHECK(khide_check_contents(&extent, chunks, NULL) == -EINVAL);

    for ( unsigned int i = 0; i < 5; i++ )
        free(chunks[i]);
}

static void contents(void)
{
    static unsigned int accepted;
    struct xen_khide_extent extent = {
        .nr_pages = 1 + below(PAGES), .nr_sites = below(LIST),
        .nr_data = below(4), .next_gfn = below(2) ? XEN_KHIDE_NO_GFN : 7,
    };
    uint32_t size = extent.nr_pages * KHIDE_PAGE_SIZE, at = 0;
    struct xen_khide_site *sites = calloc(extent.nr_sites, sizeof(*sites));
    struct xen_khide_data *data = calloc(extent.nr_data, sizeof(*data));
    uint8_t map[PAGES * KHIDE_PAGE_SIZE + 8] = {};
    uint8_t code[KHIDE_PAGE_SIZE], shadow[KHIDE_PAGE_SIZE];
    int expected, got;

    for ( unsigned int i = 0; i < extent.nr_sites; i++ )
    {
        at += below(4) ? below(size / LIST) : 2 + below(5);
        if ( i + 1 == extent.nr_sites && !below(4) )
            at = size - below(7);
        sites[i] = some_site(rarely(at));
    }

    at = 0;
    for ( unsigned int i = 0; i < extent.nr_data; i++ )
    {
        at += below(size / 2);
        data[i].offset = rarely(at);
        data[i].size = rarely(below(below(8) ? 40 : 6000));
    }

    expected = model(&extent, sites, data, map);
    got = khide_check_contents(&extent, &sites, data);
    CHECK(expected < 0 ? got < 0 : got == expected);
    accepted += got >= 0;
    CHECK(seed < 1000 || accepted > seed / 10);

    for ( uint32_t page = 0; got >= 0 && seed % 16 == 0 && page < size;
          page += KHIDE_PAGE_SIZE )
    {
        memset(code, 0xc3, sizeof(code));
        khide_make_shadow(shadow, code, page, data, extent.nr_data);

        for ( uint32_t i = 0; i < KHIDE_PAGE_SIZE; i++ )
        {
            const struct xen_khide_site *site =
                khide_find_site(&sites, extent.nr_sites, page + i);
            bool is_data = map[page + i] == 2;

            CHECK(shadow[i] == (is_data ? 0xc3 : 0x90));
            CHECK(khide_is_data(data, extent.nr_data, page + i) == is_data);
            CHECK(!site || site->offset == page + i);
        }
    }

    for ( unsigned int i = 0; got >= 0 && i < extent.nr_sites; i++ )
        CHECK(khide_find_site(&sites, extent.nr_sites, sites[i].offset) ==
              &sites[i]);

    free(sites);
    free(data);

    if ( seed % 16 == 0 )
        many_sites();
}

static void limits(void)
{
    struct xen_khide_extent extent = {
        .gfn = awkward(), .nr_pages = below(2) ? below(520) : awkward(),
        .flags = rarely(below(8)), .nr_sites = below(2) ? 0 : awkward(),
        .nr_data = below(2) ? 0 : awkward(),
    };
    bool sealed = below(2);

    CHECK(!khide_check_extent(&extent, sealed) ==
          (extent.nr_pages >= 1 && extent.nr_pages <= 512 &&
           (__uint128_t)extent.gfn + extent.nr_pages <= 1ULL << 36 &&
           extent.nr_sites <= 131072 && extent.nr_data <= 256 &&
           (extent.flags <= 1 ||
            ((extent.flags == 2 || extent.flags == 3 || extent.flags == 5) &&
             !extent.nr_sites && !extent.nr_data)) &&
           (extent.flags % 2 || !sealed)));
}

/* A patch is one of the few instructions of its kind, and fills its site. */
static void patches(void)
{
    static const char *const fixed[5][5] = {
        [1][1] = "\x66\x90",
        [2][1] = "\x0f\x1f\x44\0\0",
        [3][1] = "\x0f\x1f\x44\0\0",
        [3][3] = "\x2e\x2e\x2e\x31\xc0",
        [4][4] = "\xc3\xcc\xcc\xcc\xcc",
    };
    struct xen_khide_site site = some_site(0);
    struct xen_khide_patch patch = {
        .form = rarely(below(5)),
        .distance = below(2) ? site.distance : (int32_t)awkward(),
    };
    uint8_t insn[KHIDE_MAX_SITE_SIZE];
    int32_t disp;
    int size;

    if ( !model_site(&site) )
        return;

    size = khide_encode(&site, &patch, insn);
    CHECK(size < 0 || size == (int)size_of(&site));

    if ( patch.form != XEN_KHIDE_FORM_branch )
    {
        const char *bytes = patch.form < 5 && !patch.distance
                            ? fixed[site.kind][patch.form] : NULL;

        CHECK(bytes ? size > 0 && !memcmp(insn, bytes, size) : size < 0);
    }
    else if ( site.kind <= 2 ? patch.distance != site.distance
                             : patch.distance < INT32_MIN + 5 )
        CHECK(size < 0);
    else
    {
        CHECK(size > 0);
        CHECK(insn[0] == (uint8_t)"?\xeb\xe9\xe8\xe9"[site.kind]);
        memcpy(&disp, insn + 1, sizeof(disp));
        CHECK((size == 2 ? (int8_t)insn[1] : disp) + size == patch.distance);
    }
}

int main(int argc, char **argv)
{
    return run_property((struct property[]){
        { "contents", contents }, { "limits", limits }, { "patches", patches },
        {},
    }, argv);
}
