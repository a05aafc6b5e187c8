/* SPDX-License-Identifier: MIT */
/* Function shuffling, on made-up kernels. */

#include "consume.h"
#include "model.h"

/* Whatever the order, the loader gives what a link in that order gives. */
static void relink(void)
{
    uint32_t nr_units = 2 + below(below(4) ? 12 : 1000);
    uint32_t *order = malloc(4 * nr_units), *scratch;
    uint64_t offset = below(400) * KASLR_ALIGN;
    uint8_t key[KASLR_SEED_SIZE], *payload, *dest;
    struct kaslr_image image;
    struct kaslr_plan plan;
    struct model model;
    size_t size;

    some_bytes(key, sizeof(key));
    kaslr_draw_order(order, nr_units, key);
    if ( !below(8) )
        for ( uint32_t i = 0; i < nr_units; i++ )
            order[i] = i;

    make_model(&model, nr_units);
    payload = model_payload(&model, &size);
    CHECK(!kaslr_parse(&image, payload, size));
    CHECK(!kaslr_parse_plan(&plan, &image));

    dest = memset(malloc(model.size), 0xaa, model.size);
    scratch = malloc(4 * kaslr_scratch_words(&plan));
    CHECK(!kaslr_load_shuffled(dest, &image, offset, &plan, order, scratch));
    link_model(&model, order, offset);
    CHECK(!memcmp(dest, model.image, model.size));

    free_model(&model);
    free(payload);
    free(dest);
    free(scratch);
    free(order);
}

static enum kaslr_error consume_with(uint8_t *payload, size_t size, size_t at,
                                     uint32_t word)
{
    uint32_t old = get32(payload + at);
    enum kaslr_error error;

    put32(payload + at, word);
    error = consume(payload, size);
    put32(payload + at, old);

    return error;
}

#define HEADER(field) (plan + offsetof(struct plan_header, field))

static void bad_plans(void)
{
    struct kaslr_image image;
    struct model model;
    uint8_t *payload;
    size_t size, plan, last_ref;

    make_model(&model, 2 + below(200));
    payload = model_payload(&model, &size);
    CHECK(!consume(payload, size) && !kaslr_parse(&image, payload, size));
    plan = image.plan - payload;
    last_ref = plan + image.plan_size - 4;

    CHECK(consume_with(payload, size, HEADER(version), 2) == KASLR_NEWER_PLAN);
    CHECK(consume_with(payload, size, HEADER(nr_units), KASLR_MAX_UNITS + 1) ==
          KASLR_TOO_MANY_UNITS);
    CHECK(consume_with(payload, size, HEADER(nr_refs), 0) == KASLR_BAD_PLAN);
    CHECK(consume_with(payload, size, HEADER(flag), model.size) ==
          KASLR_BAD_PLAN);
    /* This overwrites the name of the plan's section. */
    CHECK(consume_with(payload, size, last_ref + 8, 0) == KASLR_NO_PLAN);
    if ( model.size - model.last_ref < PLAN_REF_GAP - 8 )
        CHECK(consume_with(payload, size, last_ref, PLAN_REF_GAP) ==
              KASLR_BAD_PLAN);

    for ( int i = 0; i < 30; i++ )
    {
        size_t at = below(2) ? plan + 4 * below(34)
                             : below(size - 4);

        CHECK(*kaslr_strerror(consume_with(
            payload, size, at, below(2) ? awkward()
                                        : get32(payload + at) + below(9) - 4)));
    }

    free_model(&model);
    free(payload);
}

/*
 * Counts how often each of the 120 orders of five units is drawn.  Uniform
 * draws exceed the bound with a probability of about 0.0001.
 */
static void uniformity(void)
{
    unsigned int counts[120] = {}, draws = 60000;

    for ( unsigned int i = 0; i < draws; i++ )
    {
        uint8_t key[KASLR_SEED_SIZE];
        uint32_t order[5], rank = 0;

        some_bytes(key, sizeof(key));
        kaslr_draw_order(order, 5, key);
        for ( unsigned int a = 0; a < 5; a++ )
        {
            rank *= 5 - a;
            for ( unsigned int b = a + 1; b < 5; b++ )
                rank += order[b] < order[a];
        }
        counts[rank]++;
    }

    CHECK(chi_squared(counts, 120, draws) < 186);
}

/* "write UNITS": a payload on standard output. */
static int write_payload(uint32_t nr_units)
{
    struct model model;
    uint8_t *payload;
    size_t size;

    state = nr_units;
    make_model(&model, nr_units);
    payload = model_payload(&model, &size);
    CHECK(fwrite(payload, size, 1, stdout));
    free_model(&model);
    free(payload);

    return 0;
}

int main(int argc, char **argv)
{
    if ( !strcmp(argv[1], "write") )
        return write_payload(atoi(argv[2]));

    return run_property((struct property[]){
        { "relink", relink }, { "bad_plans", bad_plans },
        { "uniformity", uniformity }, {},
    }, argv);
}
