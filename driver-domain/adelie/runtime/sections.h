/* SPDX-License-Identifier: GPL-2.0-only */
/* Finds the sections of a module that is being loaded. */

#ifndef _ADELIE_SECTIONS_H
#define _ADELIE_SECTIONS_H

#include <linux/string.h>

#include "../../../../kernel/module/internal.h"

static inline const char *name_of(const struct load_info *info, const Elf_Shdr *section)
{
	return info->secstrings + section->sh_name;
}

/* Returns the section's address and sets *@size, or returns NULL if there is no such section. */
static inline void *find_section(const struct load_info *info, const char *name, size_t *size)
{
	for (const Elf_Shdr *each = info->sechdrs; each < info->sechdrs + info->hdr->e_shnum; each++) {
		if ((each->sh_flags & SHF_ALLOC) && !strcmp(name_of(info, each), name)) {
			*size = each->sh_size;
			return (void *)each->sh_addr;
		}
	}

	return NULL;
}

#endif /* _ADELIE_SECTIONS_H */
