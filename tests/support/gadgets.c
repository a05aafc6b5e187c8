/* SPDX-License-Identifier: MIT */
/*
 * gadgets ADDRESS RETURN-THUNK FIRST-THUNK LAST-THUNK <code
 *
 * Fingerprints the code's gadgets, so that builds can be compared. It prints
 * "g ADDRESS HASH" for each, and "c RETURN-ADDRESS TARGET" for each direct call.
 *
 * A gadget starts at any byte, and has up to MAX_DEPTH instructions before a
 * return or an indirect branch. NOPs do not count, and neither do the values of
 * addresses: both can only make two builds look more alike.
 */

#include <capstone/capstone.h>
#include <err.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CODE (64 << 20)
#define MAX_DEPTH 5
#define NO_GADGET UINT8_MAX
#define ADDRESS_DIGITS 5

enum kind { PLAIN, NOP, END, DEAD_END, DIRECT_CALL };

static uint8_t code[MAX_CODE], depth[MAX_CODE + 1];
static uint64_t hashes[MAX_CODE], base, return_thunk, first_thunk, last_thunk;

static uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;

    return hash ^ hash >> 29;
}

static uint64_t mix_text(uint64_t hash, const char *text)
{
    while ( *text )
    {
        size_t digits = strncmp(text, "0x", 2) ? 0 : strspn(text + 2, "0123456789abcdef");

        if ( digits >= ADDRESS_DIGITS )
            text += 2 + digits;
        else
            hash = mix(hash, *text++);
    }

    return hash;
}

static uint64_t target_of(const cs_insn *insn)
{
    return strncmp(insn->op_str, "0x", 2) ? 0 : strtoull(insn->op_str, NULL, 16);
}

/* Until the kernel patches itself, returns and indirect branches go to thunks. */
static enum kind classify(const cs_insn *insn, uint64_t *hash)
{
    uint64_t target = target_of(insn);

    *hash = mix_text(insn->id, insn->op_str);
    switch ( insn->id )
    {
    case X86_INS_NOP:
        return NOP;

    case X86_INS_JMP:
        if ( target == return_thunk )
        {
            *hash = X86_INS_RET;
            return END;
        }
        /* fallthrough */
    case X86_INS_CALL:
        if ( target >= first_thunk && target <= last_thunk )
            *hash = mix(insn->id, target - first_thunk);
        else if ( target )
            return insn->id == X86_INS_CALL ? DIRECT_CALL : DEAD_END;
        return END;

    case X86_INS_RET:
        return END;

    case X86_INS_HLT: case X86_INS_INT3: case X86_INS_UD2:
    case X86_INS_LOOP: case X86_INS_LOOPE: case X86_INS_LOOPNE:
        return DEAD_END;

    default:
        return insn->mnemonic[0] == 'j' ? DEAD_END : PLAIN;
    }
}

static bool decode(csh capstone, cs_insn *insn, size_t at, size_t size)
{
    const uint8_t *bytes = code + at;
    uint64_t address = base + at;
    size_t left = size - at;

    return cs_disasm_iter(capstone, &bytes, &left, &address, insn);
}

/*
 * The scan runs backwards, as a gadget is an instruction and a shorter gadget.
 */
static void print_gadgets(csh capstone, cs_insn *insn, size_t size)
{
    memset(depth, NO_GADGET, size + 1);
    for ( size_t at = size; at--; )
    {
        uint64_t hash;
        enum kind kind = decode(capstone, insn, at, size) ? classify(insn, &hash) : DEAD_END;
        size_t next = at + insn->size;

        if ( kind == END )
            depth[at] = 0, hashes[at] = hash;
        else if ( kind == NOP )
            depth[at] = depth[next], hashes[at] = hashes[next];
        else if ( kind == PLAIN && depth[next] < MAX_DEPTH )
            depth[at] = depth[next] + 1, hashes[at] = mix(mix(1, hash), hashes[next]);

        if ( depth[at] != NO_GADGET )
            printf("g %" PRIx64 " %" PRIx64 "\n", base + at, hashes[at]);
    }
}

static void print_calls(csh capstone, cs_insn *insn, size_t size)
{
    uint64_t hash;

    for ( size_t at = 0; at < size; )
        if ( !decode(capstone, insn, at, size) )
            at++;
        else
        {
            at += insn->size;
            if ( classify(insn, &hash) == DIRECT_CALL )
                printf("c %" PRIx64 " %" PRIx64 "\n", base + at, target_of(insn));
        }
}

int main(int argc, char **argv)
{
    uint64_t *arguments[] = { &base, &return_thunk, &first_thunk, &last_thunk };
    size_t size = fread(code, 1, sizeof(code), stdin);
    csh capstone;
    cs_insn *insn;

    if ( argc != 5 || size == sizeof(code) )
        errx(2, "usage: gadgets ADDRESS RETURN-THUNK FIRST-THUNK LAST-THUNK, with under 64 MiB of code");
    for ( int i = 0; i < 4; i++ )
        *arguments[i] = strtoull(argv[i + 1], NULL, 16);
    if ( cs_open(CS_ARCH_X86, CS_MODE_64, &capstone) || !(insn = cs_malloc(capstone)) )
        errx(1, "Capstone cannot decode x86-64");

    print_gadgets(capstone, insn, size);
    print_calls(capstone, insn, size);

    return 0;
}
