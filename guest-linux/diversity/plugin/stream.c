// SPDX-License-Identifier: GPL-2.0-only
/*
 * Each function's choices come from SHA-256 over the seed, the file's name and the
 * function's name. So builds are reproducible in any order and in any folder, and
 * code that leaks says nothing about the rest.
 */

#include <openssl/sha.h>

#include "diversify.h"

#define UTF8_BOM "\xef\xbb\xbf"

static unsigned char seed[KEY_SIZE];

/*
 * The digits are hashed as they stand. Only scripts/seed.sh knows the ways in
 * which one number can be written, and it gives each seed a single spelling.
 */
const char *read_seed(const char *path)
{
	FILE *file = fopen(path, "r");
	char digits[64 + 1], surplus;
	int fields, failure;

	if (!file)
		return xstrerror(errno);

	fields = fscanf(file, UTF8_BOM) ?: fscanf(file, " %64[0-9a-fA-F] %c", digits, &surplus);
	failure = ferror(file) ? errno : 0;
	fclose(file);
	if (failure)
		return xstrerror(failure);
	if (fields == EOF)
		return "it is empty";
	if (fields != 1)
		return "it is not one word of up to 64 hex digits in UTF-8";

	SHA256((const unsigned char *)digits, strlen(digits), seed);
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

	/* Reject the lowest few words, without which every result is equally likely. */
	do {
		word = draw_word(stream);
	} while (word < -limit % limit);

	return word % limit;
}
