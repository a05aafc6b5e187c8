/* SPDX-License-Identifier: MIT */
/* Recognizes files that users mistake for a kernel, such as GRUB. */

#ifndef XENVEIL_IDENTIFY_H
#define XENVEIL_IDENTIFY_H

#include "kaslr.h"

/* A bzImage's unpacked copy starts with this.  See xg_unpacked.h. */
#define KASLR_UNPACKED_MAGIC "xenveil unpacked"

/* Returns KASLR_OK if the file may be an unpacked Linux. */
enum kaslr_error kaslr_identify(const uint8_t *file, size_t size);

#endif /* XENVEIL_IDENTIFY_H */
