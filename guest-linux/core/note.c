// SPDX-License-Identifier: GPL-2.0-only
/* Tells the domain builder which layers this kernel was built with. */

#include <linux/diversity.h>
#include <linux/elfnote.h>

#include "xenveil-note.h"

struct xenveil_note {
	u32 version;
	u32 layers;
};

ELFNOTE32(XENVEIL_NOTE_NAME, XENVEIL_NOTE_TYPE, ((struct xenveil_note) {
	.version = XENVEIL_NOTE_VERSION,
	.layers = (IS_ENABLED(CONFIG_XENVEIL_KHIDE) ? XENVEIL_LAYER_KHIDE : 0) |
		  (IS_ENABLED(CONFIG_XENVEIL_FGKASLR) ? XENVEIL_LAYER_FGKASLR : 0) |
		  (DIVERSIFIED ? XENVEIL_LAYER_DIVERSITY : 0) |
		  (IS_ENABLED(CONFIG_XENVEIL_LAZARUS) ? XENVEIL_LAYER_LAZARUS : 0) |
		  (IS_ENABLED(CONFIG_XENVEIL_FLARE) ? XENVEIL_LAYER_FLARE : 0) |
		  (IS_ENABLED(CONFIG_XENVEIL_ADELIE) ? XENVEIL_LAYER_ADELIE : 0) |
		  (IS_ENABLED(CONFIG_XENVEIL_INTEGRITY) ? XENVEIL_LAYER_INTEGRITY : 0),
}));
