# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Fetches Xen and Linux, and keeps a working tree of each that has our series and our files in it.
# shellcheck source=scripts/apt.sh
. "$TOP/scripts/apt.sh"

fetch_xen() {
    cd "$1" || exit
    download_source xen "$SERIES"
    dpkg-source --no-copy --extract xen_*.dsc source
    rm xen_*
}

fetch_linux() {
    unpack_packages "$1" "linux-source-$SERIES"
    cd "$1" || exit
    mkdir source
    tar -xf "usr/src/linux-source-$SERIES.tar.xz" -C source --strip-components=1
    cut -f2 versions >version
    rm -r usr versions
}

# select_upstream xen|linux: sets PATCHES, OVERLAY, PRISTINE and VERSION, and fetches the source if needed.
select_upstream() {
    local name=$1 own_tree marker home
    case $name in
        xen) home=$TOP/xen-patches PATCHES=$TOP/xen-patches own_tree=${XEN_SRC:-} marker=xen/arch/x86/Makefile ;;
        linux) home=$TOP/guest-linux PATCHES=$home/patches own_tree=${LINUX_SRC:-} marker=arch/x86/Makefile ;;
        *) die "unknown upstream '$name': use xen or linux" ;;
    esac
    SERIES=$(<"$home/upstream")
    OVERLAY=$home/overlay
    if [[ $own_tree ]]; then
        [[ -f $own_tree/$marker ]] || die "'$own_tree' has no $marker: set ${name^^}_SRC to the top of a $name $SERIES tree"
        PRISTINE=$(cd "$own_tree" && pwd)
        VERSION=local-$(find "$PRISTINE" -name .git -prune -o -type f -printf '%P %s %T@\n' | sort | sha256sum | cut -c1-16)
    else
        produce "$CACHE/fetched/$name" "$SERIES" "Fetch $name $SERIES" "about 1 min" "fetch_$name"
        PRISTINE=$CACHE/fetched/$name/source
        VERSION=$(<"$CACHE/fetched/$name/version")
    fi
}

# own_tree_version xen|linux: prints the version of the user's own tree, in a form that dpkg can compare.
own_tree_version() {
    if [[ -f $PRISTINE/debian/changelog ]]; then
        dpkg-parsechangelog -l "$PRISTINE/debian/changelog" -S Version
    elif [[ $1 == xen ]]; then
        sed -nE 's/^export XEN_(SUB|EXTRA)?VERSION *\??= *\.?([^$ ]*).*/\2/p' "$PRISTINE/xen/Makefile" | paste -sd. | tr - '~'
    else
        sed -nE 's/^(VERSION|PATCHLEVEL|SUBLEVEL) = //p' "$PRISTINE/Makefile" | paste -sd.
    fi
}

# staleness xen|linux: after select_upstream, prints a sentence if apt's lists have a newer source than the selected one.
staleness() {
    local name=$1 have=$VERSION remedy="'make update' tries to fetch it" query newest comparable
    case $name in
        xen) query=(showsrc --only-source xen) ;;
        linux) query=(show "linux-source-$SERIES") ;;
    esac
    newest=$(listed_versions "$SERIES" "${query[@]}" | sed -n 1p)
    [[ $newest ]] || die "apt lists no source of $name $SERIES, so its age is unknown: check apt's mirror"
    comparable=$newest
    if [[ $VERSION == local-* ]]; then
        have=$(own_tree_version "$name") remedy="update the tree in ${name^^}_SRC"
        # A tree from upstream has no Debian revision.
        [[ $have == *-* ]] || comparable=${newest%-*}
    fi
    dpkg --compare-versions "$have" ge "$comparable" ||
        echo "the source of ${name^} is $have, which lacks the security fixes of Debian's newest, $newest; $remedy"
}

# warn_if_stale xen|linux: goes by apt's lists as they are, so that a build from the cache needs no network.
warn_if_stale() {
    local stale
    [[ -f $CACHE/apt/list ]] || return 0
    stale=$(staleness "$1")
    [[ -z $stale ]] || printf '\nWARNING: %s.\nWARNING: this build is fit for tests, and not for real guests.\n\n' "$stale" >&2
}

# list_patches: after select_upstream, prints the path of each patch in the order in which they apply.
list_patches() {
    find "$PATCHES" -maxdepth 2 -name '*.patch' | LC_ALL=C sort
}

# stage_changes DIR: writes into DIR our version of every file that differs from upstream.
stage_changes() {
    local stage=$1 patches patch path from to
    mapfile -t patches < <(list_patches)
    for patch in "${patches[@]}"; do
        while read -r path; do
            [[ -e $stage/$path ]] || (cd "$PRISTINE" && cp --parents "$path" "$stage") || true
        done < <(sed -n 's|^--- a/||p' "$patch")
        patch --batch --forward --silent --fuzz=1 --no-backup-if-mismatch -p1 -d "$stage" <"$patch" ||
            die "${patch#"$TOP"/} does not apply to version $VERSION: rebase it (docs/development.md)," \
                "or name a tree that it fits with XEN_SRC= or LINUX_SRC="
    done
    while read -r from to; do
        [[ $from && $from != '#'* ]] || continue
        mkdir -p "$stage/$to"
        # shellcheck disable=SC2086  # the list holds patterns
        (cd "$TOP" && cp $from "$stage/$to")
    done <"$OVERLAY"
}

# prepare_tree DIR: make DIR/tree upstream plus our changes, touching only what differs so that make can
# reuse its objects. Sets CHANGES to a hash of the result.
prepare_tree() {
    local work=$1 path
    if ! is_current "$work" "$VERSION"; then
        rm -rf "$work"
        mkdir -p "$work/laid"
        rsync -a --exclude=/.git "$PRISTINE/" "$work/tree/"
        echo "$VERSION" >"$work/.key"
    fi
    rm -rf "$work/stage"
    mkdir "$work/stage"
    stage_changes "$work/stage"
    while read -r path; do
        [[ ! -e $work/stage/$path ]] || continue
        rm -f "$work/tree/$path"
        [[ ! -e $PRISTINE/$path ]] || cp "$PRISTINE/$path" "$work/tree/$path"
    done < <(find "$work/laid" -type f -printf '%P\n')
    rsync -r --checksum --delete "$work/stage/" "$work/laid/"
    rsync -r --checksum "$work/stage/" "$work/tree/"
    # shellcheck disable=SC2034  # for the caller
    CHANGES=$VERSION-$(digest_of "$work/laid")
}

digest_of() {
    TOP=$1 digest .
}
