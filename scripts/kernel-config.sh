# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Which configuration the guest kernel gets. An operator's own is remembered, so that a later build does not replace
# their kernel with the default one.

DEFAULT_CONFIG=$TOP/guest-linux/config
REMEMBERED_CONFIG=$STATE/kernel-config

# Keeps a copy rather than the path, since a file such as /boot/config-* goes away with its package.
remember_config() (
    umask 077
    mkdir -p "$STATE"
    trap 'rm -f "$REMEMBERED_CONFIG.$$"' EXIT
    python3 -B "$TOP/guest-linux/configure.py" merge "$1" >/dev/null 2>&1 || return 0
    cat -- "$1" >"$REMEMBERED_CONFIG.$$"
    mv "$REMEMBERED_CONFIG.$$" "$REMEMBERED_CONFIG"
    echo "Later builds will use this configuration too. Its copy is $REMEMBERED_CONFIG" >&2
)

# The lab's dom0 runs the guest kernel, so a build for the lab ignores the remembered configuration.
stands_in_for_operators_kernel() {
    [[ ${FOR_LAB:-} && ! ${KERNEL_CONFIG:-} && -e $REMEMBERED_CONFIG ]]
}

# Prints the path of the configuration. One that cannot be read is not remembered, and fails the build later.
guest_config() {
    if [[ ${KERNEL_CONFIG:-} ]]; then
        if [[ $KERNEL_CONFIG -ef $DEFAULT_CONFIG ]]; then
            rm -f "$REMEMBERED_CONFIG"
        else
            remember_config "$KERNEL_CONFIG"
        fi
        printf '%s\n' "$KERNEL_CONFIG"
    elif [[ -e $REMEMBERED_CONFIG ]] && ! stands_in_for_operators_kernel; then
        echo "Using your configuration, $REMEMBERED_CONFIG. Delete it for the default one." >&2
        printf '%s\n' "$REMEMBERED_CONFIG"
    else
        printf '%s\n' "$DEFAULT_CONFIG"
    fi
}

has_chosen() {
    [[ ${KERNEL_CONFIG:-} || -e $REMEMBERED_CONFIG ]]
}

# Records for packaged_kernel, which may run as another user, why build/guest has the kernel that it has.
mark_guest_kernel() {
    if stands_in_for_operators_kernel; then
        touch "$BUILD/guest/stand-in"
    elif has_chosen; then
        touch "$BUILD/guest/chosen"
    fi
}

# Prints the folder of the kernel that goes into packages and guests: the operator's choice, or else the full kernel.
packaged_kernel() {
    local folder=$BUILD/kernels/full
    [[ ! -e $BUILD/guest/stand-in || ${FOR_LAB:-} ]] ||
        die "build/guest has the lab's kernel, not the one of your configuration: run 'make linux' first"
    [[ ! -e $BUILD/guest/chosen && ! ${FOR_LAB:-} ]] || folder=$BUILD/guest
    [[ -f $folder/release ]] || die "there is no kernel for guests yet: run 'make guest-kernel' first"
    printf '%s\n' "$folder"
}
