/* SPDX-License-Identifier: MIT */
/* Properties of the code that reads a guest's settings and its kernel file. */

#include "check.h"
#include "bytes.h"
#include "identify.h"
#include "near-miss.h"
#include "obstacles.h"
#include "require.h"
#include "xenveil-note.h"

#define PICK(array) array[below(sizeof(array) / sizeof(*array))]

static const char *const names[KASLR_LAYERS] = {
    "kaslr", "fgkaslr", "diversity", "khide", "lazarus", "flare", "adelie",
    "integrity",
};

/* xenveil.require= counts, however it is quoted, only where Linux sees it. */
static void demands(void)
{
    static const struct {
        const char *format;
        bool counts;
    } forms[] = {
        { "xenveil.require=%s", true }, { "xenveil.require=,%s,,", true },
        { "\"xenveil.require=%s\"", true }, { "xenveil.require=\"%s\"", true },
        { "a=\" xenveil.require=%s\"", false }, { "a=xenveil.require=%s", false },
        { "xenveil.requires=%s", false }, { "--%s", false }, { "--=%s", false },
    };
    static const char *const spaces[] = { " ", "\t", "  ", "\n", "\xa0" };
    bool wanted[KASLR_LAYERS] = {}, for_init = false;
    struct kaslr_demands found;
    char text[2000] = "";

    for ( int i = below(12); i--; strcat(text, PICK(spaces)) )
    {
        unsigned int layer = below(KASLR_LAYERS);
        typeof(*forms) form = PICK(forms);

        if ( !below(10) )
        {
            strcat(text, "--");
            for_init = true;
            continue;
        }
        sprintf(text + strlen(text), form.format, names[layer]);
        wanted[layer] |= form.counts && !for_init;
    }

    kaslr_read_demands(&found, text);
    CHECK(!memcmp(found.required, wanted, sizeof(wanted)) && !*found.unknown);
    CHECK(found.any == !!memchr(wanted, true, sizeof(wanted)));
}

/*
 * A complaint must be printable: it quotes a boot menu that the guest writes.
 */
static void complaints(void)
{
    static const char *const words[] = {
        " xenveil.require=", "khide", "kaslr", "flare", ",", " ", "\"", "=",
        "\033[2J", "\xff", "%s%n", "adelie.period-ms=0", "aaaaaaaaaaaaaaaaaaaa",
    };
    const struct kaslr_guest guest = { .pv = below(2), .kaslr = below(2) };
    const struct kaslr_image image = { .layers = any() };
    char text[8192] = "", complaint[XENVEIL_COMPLAINT_SIZE], *exact;
    struct kaslr_demands found;

    for ( int i = below(below(2) ? 8 : 400); i--; )
        strcat(text, PICK(words));
    kaslr_read_demands(&found, exact = strdup(text));
    free(exact);

    if ( kaslr_meets_demands(complaint, &found, &guest, &image) )
    {
        CHECK(!*found.unknown && !found.required[KASLR_LAYER_KHIDE]);
        return;
    }
    CHECK(strstr(complaint, "off that list"));
    for ( const char *p = complaint; *p; p++ )
        CHECK(*p >= ' ' && *p <= '~');
}

static bool is_printable(const char *text)
{
    for ( ; *text; text++ )
        if ( *text < ' ' || *text > '~' )
            return false;

    return true;
}

/* The last sound value of a key counts, and a faulty one changes nothing. */
static void settings(void)
{
    static const char *const modes[] = { "off", "base", "function" };
    static const char *const keys[] = {
        "kaslr=", "khide=", "khide_memory=", "kalsr=", "khide_memory",
        "integrity=",
    };
    static const char *const junk[] = {
        "\033[2J", "\xff", "%s%n", "x", "=", "-", "offf", "1025", "2 ",
        "99999999999999999999", "-18446744073709551615",
    };
    unsigned int mode = 0, khide = 0, mb = XENVEIL_DEFAULT_KHIDE_MB;
    char text[1000], complaint[XENVEIL_COMPLAINT_SIZE];
    struct xenveil_settings found;

    xenveil_default_settings(&found);

    for ( int i = below(8); i--; )
    {
        unsigned int kind = below(5);
        const char *key = PICK(keys);
        char *exact;

        if ( kind == 0 )
            sprintf(text, "xenveil.kaslr=%s", modes[mode = below(3)]);
        else if ( kind == 1 )
            sprintf(text, "xenveil.khide=%u", khide = below(2));
        else if ( kind == 2 )
            sprintf(text, "xenveil.khide_memory=%u", mb = 1 + below(1024));
        else
        {
            sprintf(text, "%s%s", kind == 3 ? "xenveil." : "", key);
            for ( int n = 1 + below(below(2) ? 1 : 40); n--; )
                strcat(text, PICK(junk));
        }

        exact = strdup(text);
        *complaint = '\0';
        CHECK(xenveil_is_setting(exact) == (kind != 4));
        CHECK(xenveil_apply_setting(complaint, &found, exact) == (kind != 3));
        if ( kind != 4 || strchr(key, '=') )
            CHECK(xenveil_is_stray_setting(complaint, exact) == (kind == 4));
        else
            xenveil_is_stray_setting(complaint, exact);
        free(exact);

        CHECK(is_printable(complaint) && (kind != 3 || strstr(complaint, "; ")));
        CHECK(found.kaslr == (mode > 0) && found.shuffle == (mode == 2));
        CHECK(found.khide == khide && found.khide_mb == mb);
    }
}

/* The expected answers are those of the support table in docs/guests.md. */
static void obstacles(void)
{
    const struct xenveil_config config = {
        .type = below(4), .names_kernel = below(2), .no_hap = !below(4),
        .nested_hvm = !below(4), .altp2m = !below(4), .altp2mhvm = !below(4),
        .firmware = below(3) ? NULL : "bios=",
    };
    const enum xenveil_host host = below(XENVEIL_HOST_OTHER_VERSION + 1);
    const bool hvm = config.type == XENVEIL_TYPE_HVM, khide = below(2);
    const uint32_t layers = any();
    struct xenveil_settings asked = { .khide = khide };
    char buffer[XENVEIL_COMPLAINT_SIZE];
    const char *found[] = {
        xenveil_config_obstacle(buffer, &config, khide),
        xenveil_host_obstacle(host, khide),
        xenveil_kernel_obstacle(layers, khide),
    };
    bool supported = !hvm ? config.type == XENVEIL_TYPE_PVH :
                     config.names_kernel ? !config.firmware : khide;

    if ( khide && (config.no_hap || config.nested_hvm || config.altp2m ||
                   (hvm && config.altp2mhvm)) )
        supported = false;

    CHECK((!found[0]) == supported);
    CHECK((!found[1]) == (khide ? host == XENVEIL_HOST_READY ||
                                  host == XENVEIL_HOST_NO_MBEC
                                : host != XENVEIL_HOST_STOCK_XEN));
    CHECK((!found[2]) == (!khide || (layers & XENVEIL_LAYER_KHIDE)));

    for ( int i = 0; i < 3; i++ )
        CHECK(!found[i] || (is_printable(found[i]) && strstr(found[i], "; ") &&
                            strlen(found[i]) < XENVEIL_COMPLAINT_SIZE - 1));

    xenveil_complete_settings(&asked, &config);
    CHECK(asked.kaslr == (khide && hvm && config.names_kernel));
}

/* Integrity takes both keys, a host that is ready, and a kernel that has it. */
static void integrity(void)
{
    const enum xenveil_host host = below(XENVEIL_HOST_OTHER_VERSION + 1);
    const struct kaslr_image image = { .layers = any() };
    const bool khide = below(2), asked = below(2);
    const bool declared = image.layers & XENVEIL_LAYER_INTEGRITY;
    const struct kaslr_guest guest = { .khide = khide, .integrity = asked };
    const char *arg = asked ? "xenveil.integrity=1" : "xenveil.integrity=0";
    struct xenveil_settings settings = { .khide = khide, .integrity = below(2) };
    char complaint[XENVEIL_COMPLAINT_SIZE];
    struct kaslr_demands demands;
    const char *found[3];

    CHECK(xenveil_apply_setting(complaint, &settings, arg));
    CHECK(settings.integrity == asked && xenveil_setting_is_off(arg) == !asked);

    found[0] = xenveil_integrity_settings_obstacle(&settings);
    found[1] = xenveil_integrity_host_obstacle(host);
    found[2] = xenveil_integrity_kernel_obstacle(image.layers);
    CHECK((!found[0]) == (khide || !asked));
    CHECK((!found[1]) == (host == XENVEIL_HOST_READY));
    CHECK((!found[2]) == declared);
    for ( int i = 0; i < 3; i++ )
        CHECK(!found[i] || (is_printable(found[i]) && strstr(found[i], "; ") &&
                            strlen(found[i]) < XENVEIL_COMPLAINT_SIZE - 1));

    kaslr_read_demands(&demands, "xenveil.require=integrity");
    if ( kaslr_meets_demands(complaint, &demands, &guest, &image) )
        CHECK(asked && declared);
    else
        CHECK(!(asked && declared) && strstr(complaint, "off that list"));
}

static void slips(void)
{
    static const char *const keys[] = {
        "kaslr", "khide", "khide_memory", "integrity",
    };
    char key[600], letter = 'a' + below(26), *exact;
    size_t length = strlen(strcpy(key, PICK(keys))), at = below(length - 1);

    switch ( below(4) )
    {
    case 0:
        key[at + below(2)] = letter;
        break;
    case 1:
        memmove(key + at, key + at + 1, length - at);
        break;
    case 2:
        memmove(key + at + 1, key + at, length - at + 1);
        key[at] = letter;
        break;
    default:
        letter = key[at];
        key[at] = key[at + 1];
        key[at + 1] = letter;
    }
    CHECK(xenveil_near_miss(key));

    /*
     * No string of these letters, at any length, is close to one of our keys.
     */
    length = below(below(2) ? 12 : sizeof(key));
    for ( key[length] = '\0'; length--; )
        key[length] = "kbcx_.0"[below(7)];
    CHECK(!xenveil_near_miss(exact = strdup(key)));
    free(exact);
}

static void kinds(void)
{
    uint8_t file[256] = {}, *exact;
    enum kaslr_error kind = KASLR_GRUB;
    bool wide = below(2);
    size_t size = below(sizeof(file) + 1);

    if ( below(2) )
    {
        memcpy(file, "MZ", 2);
        put32(file + 0x3c, 64);
        memcpy(file + 64, "PE\0\0\x64\x86\3", 7);
        memcpy(file + 88 + 40 * below(3), wide ? ".linux" : ".linuxx", 7);
        kind = wide ? KASLR_UNIFIED_IMAGE : KASLR_EFI_PROGRAM;
    }
    else
    {
        memcpy(file, wide ? "\177ELF\2" : "\177ELF\1", 5);
        file[wide ? 32 : 28] = 64;
        file[wide ? 56 : 44] = 1;
        file[64] = 1;
        file[64 + (wide ? 8 : 4)] = 128;
        memcpy(file + 128, "mimg", 4);
    }
    CHECK(kaslr_identify(file, sizeof(file)) == kind);

    for ( int i = below(4); i--; )
        put32(file + below(44) * 4, awkward());
    exact = memcpy(malloc(size), file, size);
    CHECK(*kaslr_strerror(kaslr_identify(exact, size)));
    free(exact);
}

int main(int argc, char **argv)
{
    return run_property((struct property[]){
        { "demands", demands }, { "complaints", complaints },
        { "slips", slips }, { "kinds", kinds },
        { "settings", settings }, { "obstacles", obstacles },
        { "integrity", integrity }, {},
    }, argv);
}
