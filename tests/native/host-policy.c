/* SPDX-License-Identifier: MIT */
/* Properties of the parser of the host's policy. */

#include "check.h"
#include "host-policy.h"

#define PICK(array) array[below(sizeof(array) / sizeof(*array))]

static char complaint[XENVEIL_POLICY_COMPLAINT_SIZE];

/* The buffer has the text's exact size, so that ASan sees any step outside. */
static bool parse(struct xenveil_policy *policy, const char *text,
                  const char *name)
{
    size_t size = strlen(text);
    char *exact = memcpy(malloc(size), text, size);
    bool valid = xenveil_parse_policy(complaint, policy, "p", exact, size, name);

    free(exact);

    return valid;
}

/* Spacing, quotes, comments, line ends and a BOM do not change the meaning. */
static void spellings(void)
{
    static const char *const keys[] = {
        "kaslr", "khide", "khide_memory", "integrity", "require", "exempt",
    };
    static const char *const values[][4] = {
        { "off", "base", "function", "function" },
        { "0", "1", "1", "1" },
        { "1", "64", "128", "1024" },
        { "0", "1", "1", "1" },
        { "kaslr", "khide", "kaslr,khide", "fgkaslr , khide," },
        { "work", "legacy-*,win*", "x, wo?k", "wor" },
    };
    static const char *const blanks[] = { "", "", " ", "\t", "   " };
    static const char *const quotes[] = { "", "\"", "'" };
    static const char *const comments[] = { "", "", "# it's \"x = 1", "#" };
    const char *end = below(2) ? "\n" : "\r\n";
    char clean[1000] = "", messy[1000] = "";
    struct xenveil_policy a, b;

    if ( below(2) )
        strcat(messy, "\xef\xbb\xbf");

    for ( unsigned int key = 0; key < XENVEIL_POLICY_KEYS; key++ )
    {
        const char *value = PICK(values[key]), *quote = PICK(quotes);

        if ( below(4) )
        {
            sprintf(strchr(clean, 0), "%s = \"%s\"", keys[key], value);
            sprintf(strchr(messy, 0), "%s%s%s=%s%s%s%s", PICK(blanks), keys[key],
                    PICK(blanks), PICK(blanks), quote, value, quote);
        }
        strcat(clean, "\n");
        sprintf(strchr(messy, 0), "%s%s%s", PICK(blanks), PICK(comments),
                key < XENVEIL_KEY_EXEMPT || below(2) ? end : "");
    }

    CHECK(parse(&a, clean, "work") && parse(&b, messy, "work--incoming"));
    CHECK(!memcmp(a.lines, b.lines, sizeof(a.lines)));
    CHECK(!memcmp(a.defaults, b.defaults, sizeof(a.defaults)));
    CHECK(a.required.kaslr == b.required.kaslr &&
          a.required.shuffle == b.required.shuffle &&
          a.required.khide == b.required.khide && a.exempt == b.exempt);
    CHECK(a.exempt == (strstr(clean, "\"work\"") || strstr(clean, "wo?k")));
    CHECK(a.required.khide == (!a.exempt && (strstr(clean, "khide\"") ||
                                             strstr(clean, "khide,"))));
}

/* Any text is read or refused, and a refusal names a line that exists. */
static void garbage(void)
{
    static const char *const words[] = {
        "kaslr", "khide", "require", "exempt", "khide_memory", "=", " = ", "\"",
        "'", "\n", "\n", "\r", "#", ",", "*", "[", "\\", "base", "1", "\033[2J",
        "\xff", "%s%n", "00000000000000000000000000000000000000001",
    };
    struct xenveil_policy policy;
    char text[20000] = "";
    unsigned int line, lines = 1;

    for ( int i = below(below(2) ? 8 : 400); i--; )
        strcat(text, PICK(words));
    if ( parse(&policy, text, "work") )
        return;

    for ( const char *p = text; *p; p++ )
        lines += *p == '\n';
    CHECK(sscanf(complaint, "p:%u: ", &line) == 1 && line && line <= lines);
    for ( const char *p = complaint; *p; p++ )
        CHECK(*p >= ' ' && *p <= '~');
}

/* A guest's own key wins over a default, and nothing wins over require. */
static void precedence(void)
{
    static char *const own[] = {
        "-nographic", "xenveil.kaslr=off", "xenveil.kaslr=base",
        "xenveil.khide=0", "xenveil.khide_memory=9",
    };
    char *args[] = { PICK(own), PICK(own), NULL }, said[100];
    struct xenveil_settings settings = {};
    struct xenveil_policy policy;
    const char *setting;

    CHECK(parse(&policy, "kaslr=function\nkhide=1\nrequire=kaslr,khide", "a"));
    sprintf(said, "%s %s", args[0], args[1]);
    xenveil_apply_setting(complaint, &settings, args[0]);
    xenveil_apply_setting(complaint, &settings, args[1]);
    for ( unsigned int key = 0; key < XENVEIL_NR_KEYS; key++ )
        if ( (setting = xenveil_policy_default(&policy, key, args)) )
            CHECK(xenveil_apply_setting(complaint, &settings, setting));

    CHECK(settings.shuffle == !strstr(said, "kaslr="));
    CHECK(settings.khide == !strstr(said, "khide=0"));
    if ( xenveil_meets_policy(complaint, &policy, &settings) )
        CHECK(settings.kaslr && settings.khide);
    else
        CHECK(!(settings.kaslr && settings.khide) &&
              !strncmp(complaint, "p:3: ", 5));
}

/* A default of integrity goes to the guests that have khide, and to no other. */
static void integrity(void)
{
    static char *const own[] = {
        "-nographic", "xenveil.khide=0", "xenveil.khide=1",
        "xenveil.default.khide=1", "xenveil.integrity=0",
        "xenveil.default.integrity=0",
    };
    char *args[] = { PICK(own), PICK(own), NULL }, text[100], said[100];
    const bool required = below(2);
    struct xenveil_settings settings = {};
    struct xenveil_policy policy;
    const char *setting;

    sprintf(text, "integrity=1\nkhide=%u\n%s", (unsigned int)below(2),
            required ? "require=integrity" : "");
    CHECK(parse(&policy, text, "a"));
    sprintf(said, "%s %s", args[0], args[1]);
    xenveil_apply_setting(complaint, &settings, args[0]);
    xenveil_apply_setting(complaint, &settings, args[1]);
    for ( unsigned int key = 0; key < XENVEIL_NR_KEYS; key++ )
        if ( (setting = xenveil_policy_default(&policy, key, args)) )
            CHECK(xenveil_apply_setting(complaint, &settings, setting));

    CHECK(settings.integrity == (settings.khide && !strstr(said, "integrity")));
    CHECK(xenveil_meets_policy(complaint, &policy, &settings) ==
          (!required || settings.integrity));
}

int main(int argc, char **argv)
{
    return run_property((struct property[]){
        { "spellings", spellings }, { "garbage", garbage },
        { "precedence", precedence }, { "integrity", integrity }, {},
    }, argv);
}
