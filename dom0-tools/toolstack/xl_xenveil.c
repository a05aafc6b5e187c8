/* SPDX-License-Identifier: LGPL-2.1-only */
/* Hands xenveil's config keys to libxl, which is what judges their values. */

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <libxl.h>
#include <libxl_utils.h>
#include <libxlutil.h>

#include "xl.h"
#include "xl_parse.h"
#include "xl_utils.h"

static void append(libxl_string_list *list, char *item)
{
    int length = libxl_string_list_length(list);

    *list = xrealloc(*list, (length + 2) * sizeof(**list));
    (*list)[length] = item;
    (*list)[length + 1] = NULL;
}

void parse_xenveil_config(XLU_Config *config, libxl_domain_build_info *b_info)
{
    static const struct {
        const char *name, *off;
    } keys[] = {
        { "kaslr", "off" },
        { "khide", "0" },
        { "khide_memory", NULL },
    };
    size_t i;

    for (i = 0; i < sizeof(keys) / sizeof(*keys); i++) {
        const char *value;
        char *setting;
        int e = xlu_cfg_get_string(config, keys[i].name, &value, 1);

        if (e && e != ESRCH) {
            fprintf(stderr, "xl: %s is a list; give it a single value\n",
                    keys[i].name);
            exit(EXIT_FAILURE);
        }

        /* A guest that asks for nothing stays fit for stock Xen. */
        if (e || (keys[i].off && !strcmp(value, keys[i].off)))
            continue;

        xasprintf(&setting, "xenveil.%s=%s", keys[i].name, value);
        append(&b_info->extra, setting);
    }
}
