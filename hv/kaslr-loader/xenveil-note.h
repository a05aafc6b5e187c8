/* SPDX-License-Identifier: MIT */
/*
 * The ELF note in which a kernel declares the layers that it was built with.
 * Its body is two 32-bit words: the version, and a mask of layers.  Later
 * versions may only append to it.
 */

#ifndef XENVEIL_NOTE_H
#define XENVEIL_NOTE_H

#define XENVEIL_NOTE_NAME	"xenveil"
#define XENVEIL_NOTE_TYPE	0x78760001
#define XENVEIL_NOTE_VERSION	1

#define XENVEIL_LAYER_KHIDE	0x1
#define XENVEIL_LAYER_FGKASLR	0x2
#define XENVEIL_LAYER_DIVERSITY	0x4
#define XENVEIL_LAYER_LAZARUS	0x8
#define XENVEIL_LAYER_FLARE	0x10
#define XENVEIL_LAYER_ADELIE	0x20
#define XENVEIL_LAYER_INTEGRITY	0x40

/* An empty note of this type marks an output of "xenveil randomize". */
#define XENVEIL_NOTE_RANDOMIZED	0x78760002

#endif /* XENVEIL_NOTE_H */
