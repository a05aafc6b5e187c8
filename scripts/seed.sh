# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# The secret that makes this host's kernels differ from everybody else's.

# Not in the cache, which is safe to delete.
SEED_FILE=${XDG_STATE_HOME:-$HOME/.local/state}/xenveil/seed

# normal_seed TEXT WHERE: 64 lower-case digits, however the number was written.
normal_seed() {
    local digits=${1#$'\xef\xbb\xbf'}
    digits=${digits//[[:space:]]/}
    digits=${digits#0[xX]}
    [[ $digits =~ ^[[:xdigit:]]{1,64}$ ]] || die "$2 is not a seed: give 1 to 64 hex digits"
    printf '%64s\n' "${digits,,}" | tr ' ' 0
}

# Prints $SEED, or else this host's, which the first build draws.
build_seed() (
    if [[ ${SEED:-} ]]; then
        normal_seed "$SEED" SEED=
        return
    fi
    if [[ ! -e $SEED_FILE ]]; then
        umask 077
        mkdir -p "${SEED_FILE%/*}"
        od -v -An -tx1 -N32 /dev/urandom | tr -d ' \n' >"$SEED_FILE.$$"
        mv -n "$SEED_FILE.$$" "$SEED_FILE"
        rm -f "$SEED_FILE.$$"
        echo "Drew this host's seed. Keep it private: $SEED_FILE" >&2
    fi
    (((8#$(stat -L -c %a "$SEED_FILE") & 8#077) == 0)) ||
        die "other users can open the seed in $SEED_FILE: delete it to draw a new one, or 'chmod 600' it"
    normal_seed "$(head -c 1024 "$SEED_FILE")" "$SEED_FILE"
)
