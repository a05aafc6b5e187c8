/* SPDX-License-Identifier: MIT */
/* The libFuzzer target for the parsers of images and plans: "make fuzz". */

#include "consume.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if ( !*kaslr_strerror(consume(data, size)) )
        abort();

    return 0;
}
