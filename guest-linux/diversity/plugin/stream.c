// SPDX-License-Identifier: GPL-2.0-only
/*
 * Each function's choices come from SHA-256 over the seed, the file's name and
 * its own. So builds are reproducible in any order and in any folder, and code
 * that leaks says nothing about the rest.
 */

#include <openssl/sha.h>

#include "diversify.h"

#define MAX_SEED_SIZE 1024
#define BOM "\xef\xbb\xbf"

static unsigned char seed[KEY_SIZE];

const char *read_seed(const char *path)
{
	unsigned char text[MAX_SEED_SIZE + 1];
	FILE *file = fopen(path, "r");
	size_t size, at, kept = 0;
	int failure;

	if (!file)
		return xstrerror(errno);

	size = fread(text, 1, sizeof(text), file);
	failure = ferror(file) ? errno : 0;
	fclose(file);
	if (failure)
		return xstrerror(failure);
	if (size > MAX_SEED_SIZE)
		return "it has more than 1024 bytes";

	for (at = size >= 3 && !memcmp(text, BOM, 3) ? 3 : 0; at < size; at++)
		if (!ISSPACE(text[at]))
			text[kept++] = text[at];
	if (!kept)
		return "it is empty";

	SHA256(text, kept, seed);
	return NULL;
}

const char *draw_seed(void)
{
	return getentropy(seed, sizeof(seed)) ? xstrerror(errno) : NULL;
}

static void absorb(struct stream *stream, const char *text)
{
	unsigned char both[2 * KEY_SIZE];

	memcpy(both, stream->key, KEY_SIZE);
	SHA256((const unsigned char *)text, strlen(text), both + KEY_SIZE);
	SHA256(both, sizeof(both), stream->key);
}

void start_stream(struct stream *stream, const char *purpose)
{
	memset(stream, 0, sizeof(*stream));
	memcpy(stream->key, seed, KEY_SIZE);
	absorb(stream, purpose);
	absorb(stream, lbasename(main_input_filename));
	absorb(stream, IDENTIFIER_POINTER(DECL_ASSEMBLER_NAME(current_function_decl)));
}

static unsigned int draw_word(struct stream *stream)
{
	unsigned int word;

	if (!stream->left) {
		unsigned char input[KEY_SIZE + sizeof(stream->counter)];

		memcpy(input, stream->key, KEY_SIZE);
		memcpy(input + KEY_SIZE, &stream->counter, sizeof(stream->counter));
		SHA256(input, sizeof(input), stream->block);
		stream->counter++;
		stream->left = KEY_SIZE;
	}

	stream->left -= sizeof(word);
	memcpy(&word, stream->block + stream->left, sizeof(word));
	return word;
}

unsigned int draw_below(struct stream *stream, unsigned int limit)
{
	unsigned int word;

	/* The lowest words would favour small results. */
	do {
		word = draw_word(stream);
	} while (word < -limit % limit);

	return word % limit;
}
