# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# What every build script shares: locations, progress, and failure.
set -euo pipefail
shopt -s inherit_errexit nullglob

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
BUILD=$TOP/build
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/xenveil
# What must outlive the cache, which is safe to delete: the seed and the operator's kernel configuration.
STATE=${XDG_STATE_HOME:-$HOME/.local/state}/xenveil
JOBS=${JOBS:-$(nproc)}
export TOP BUILD CACHE STATE JOBS
export CCACHE_DIR=$CACHE/ccache CCACHE_BASEDIR=$CACHE LC_ALL=C
export PATH=/usr/lib/ccache:/usr/bin:/bin:/usr/sbin:/sbin
# The upstream builds must not inherit our own make's flags and variables.
unset MAKEFLAGS MFLAGS MAKELEVEL

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

[[ $CACHE =~ ^/[[:alnum:]/._+@-]*$ ]] ||
    die "Xen and Linux cannot be built in '$CACHE': set XDG_CACHE_HOME to an absolute path" \
        "without spaces or punctuation"
mkdir -p "$CACHE/logs" "$BUILD"
# The cache holds the kernel's seed and objects, which are secrets.
chmod 700 "$CACHE"

# step TITLE ESTIMATE COMMAND...: run a long command with its output in a log, and show that it is alive.
step() {
    local title=$1 estimate=$2 log start=$SECONDS status=0 ticker
    shift 2
    log=$CACHE/logs/${title//[^[:alnum:].]/-}.log
    printf '==> %s (%s)\n' "$title" "$estimate" >&2
    (
        trap 'kill $! 2>/dev/null; exit' TERM
        while sleep 60 >/dev/null 2>&1 & wait $! && kill -0 $$ 2>/dev/null; do
            printf '    %s: %d min so far\n' "$title" $(((SECONDS - start) / 60)) >&2
        done
    ) >/dev/null &
    ticker=$!
    # COMMAND runs in a subshell outside any condition, because bash would otherwise ignore errexit inside it.
    set +e
    (set -e; "$@") >"$log" 2>&1 </dev/null
    status=$?
    set -e
    kill "$ticker" 2>/dev/null || true
    if ((status)); then
        tail -n 40 "$log" >&2
        die "'$title' failed; the whole log is $log"
    fi
    printf '    %s: done in %d s\n' "$title" $((SECONDS - start)) >&2
}

# lock NAME: checkouts share the cache, so only one at a time may work on NAME.
lock() {
    local fd
    exec {fd}>"$CACHE/$1.lock"
    flock -n "$fd" || { echo "waiting for another build of $1" >&2; flock "$fd"; }
}

# digest PATH...: one hash over the names and contents of these files and folders of the checkout.
digest() {
    (cd "$TOP" && find "$@" -type f ! -name '*.pyc' -print0 | sort -z | xargs -0 sha256sum) |
        sha256sum | cut -c1-16
}

# is_current DIR KEY: was DIR completed from the inputs that KEY stands for?
is_current() {
    [[ -f $1/.key && $(<"$1/.key") == "$2" ]]
}

# produce DIR KEY TITLE ESTIMATE COMMAND...: unless DIR is current, have COMMAND fill an empty folder,
# passed as its last argument, that then replaces DIR.
produce() {
    local dir=$1 key=$2
    shift 2
    is_current "$dir" "$key" && return
    rm -rf "$dir.new"
    mkdir -p "$dir.new"
    step "$@" "$dir.new"
    echo "$key" >"$dir.new/.key"
    rm -rf "$dir"
    mv "$dir.new" "$dir"
}

# publish DIR NAME: copy a finished product out of the cache, to build/NAME.
publish() {
    mkdir -p "$BUILD/$2"
    rsync -a --delete "$1/" "$BUILD/$2/"
}
