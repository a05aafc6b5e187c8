/* SPDX-License-Identifier: MIT */
/* The one rule by which xl, libxl and "xenveil check" know a misspelt key. */

#ifndef XENVEIL_NEAR_MISS_H
#define XENVEIL_NEAR_MISS_H

/* No more letters of a key than this are compared. */
#define XENVEIL_MAX_KEY 255

/*
 * Returns the remedy if @key was meant to ask for a protection, and NULL for
 * any other key, which includes all of stock xl's.  Our own keys match too, so
 * the caller must rule them out.
 */
const char *xenveil_near_miss(const char *key);

#endif /* XENVEIL_NEAR_MISS_H */
