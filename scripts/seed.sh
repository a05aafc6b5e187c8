# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# The secret that makes this host's kernels differ from everybody else's.

# normal_seed TEXT WHERE: prints the seed as 64 lower-case digits, however the number was written. The compiler plugin
# and asm_nops.py hash those digits as they stand. WHERE names the source in an error.
normal_seed() {
    local digits=${1#$'\xef\xbb\xbf'}
    digits=${digits//[[:space:]]/}
    digits=${digits#0[xX]}
    [[ $digits =~ ^[[:xdigit:]]{1,64}$ ]] || die "$2 is not a seed: give 1 to 64 hex digits, in UTF-8"
    printf '%64s\n' "${digits,,}" | tr ' ' 0
}

draw_seed() (
    umask 077
    mkdir -p "$STATE"
    od -v -An -tx1 -N32 /dev/urandom | tr -d ' \n' >"$1.$$"
    mv -n "$1.$$" "$1"
    rm -f "$1.$$"
    echo "Drew this host's seed. Keep it private: $1" >&2
)

# Prints the seed from $SEED, or from the file $SEED_FILE, or else this host's own, which the first build draws.
build_seed() {
    local file=${SEED_FILE:-$STATE/seed}
    if [[ ${SEED:-} ]]; then
        [[ ! ${SEED_FILE:-} ]] || die "both SEED and SEED_FILE are set: unset one"
        normal_seed "$SEED" SEED=
        return
    fi
    [[ ${SEED_FILE:-} || -e $file ]] || draw_seed "$file"
    [[ -r $file && ! -d $file ]] || die "cannot read a seed from ${file@Q}: name a file of hex digits in SEED_FILE="
    (((8#$(stat -L -c %a -- "$file") & 8#077) == 0)) ||
        die "other users can open the seed in ${file@Q}: replace it with a new one, or 'chmod 600' it"
    normal_seed "$(head -c 1024 -- "$file")" "${file@Q}"
}
