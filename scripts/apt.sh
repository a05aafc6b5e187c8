# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Downloads through apt on lists of our own: no root, and the system's state stays as it is.

# debian_mirror LABEL: where this system gets that part of Debian.
debian_mirror() {
    local mirror
    # shellcheck disable=SC2016  # $(REPO_URI) is apt's own syntax
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Label: $1" | sed -n 1p)
    [[ $mirror ]] || die "apt knows no $1 archive: add it to apt's sources and run 'apt-get update'"
    echo "$mirror"
}

private_apt() {
    local program=$1 state=$CACHE/apt
    shift
    "$program" -o "Dir::Etc::sourcelist=$state/list" -o "Dir::Etc::sourceparts=$state/parts" \
        -o "Dir::State::lists=$state/lists" -o "Dir::Cache=$state/cache" -o Dir::State::status=/dev/null \
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3 -o Acquire::Languages=none "$@"
}

refresh_apt_lists() (
    local state=$CACHE/apt key='[arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]' main security
    lock apt
    [[ -z $(find "$state/list" -mmin -60 2>/dev/null) ]] || return 0
    main=$(debian_mirror Debian)
    security=$(debian_mirror Debian-Security)
    mkdir -p "$state"/{lists/partial,cache/archives/partial,parts}
    cat >"$state/list" <<LIST
deb $key $main bookworm main
deb $key $security bookworm-security main
deb-src $key $main bookworm main
deb-src $key $security bookworm-security main
deb-src $key $main trixie main
LIST
    private_apt apt-get update --error-on=any || { rm "$state/list"; return 1; }
)

# unpack_packages DIR PACKAGE...: the packages' files, without installing them.
unpack_packages() (
    cd "$1" || exit
    shift
    refresh_apt_lists
    private_apt apt-get download "$@"
    for package in *.deb; do
        dpkg-deb --extract "$package" .
        dpkg-deb --show "$package" >>versions
        rm "$package"
    done
)

# listed_versions SERIES QUERY...: the versions of SERIES in apt-cache's answer, newest first.
listed_versions() {
    local series=$1
    shift
    private_apt apt-cache "$@" | sed -n "s/^Version: \(${series//./\\.}[.+-]\)/\1/p" | sort -urV
}

# download_source PACKAGE SERIES [OPTION...]: into this folder, the newest source of SERIES that apt delivers.
# A mirror may list a version that it does not have, so the result need not be Debian's newest.
download_source() {
    local package=$1 series=$2 version
    shift 2
    refresh_apt_lists
    for version in $(listed_versions "$series" showsrc --only-source "$package"); do
        if private_apt apt-get source --only-source --download-only "$@" "$package=$version"; then
            echo "$version" >version
            return
        fi
        rm -f ./*
    done
    die "apt delivers no source of $package $series: check the network and apt's mirror"
}
