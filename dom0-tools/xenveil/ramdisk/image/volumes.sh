# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# Part of mount-root: finds a file system on LVM or LUKS, or on one above the other. There is no udev here.

export DM_DISABLE_UDEV=1 LVM_SUPPRESS_FD_WARNINGS=1

# Prints the block devices, without LVM's snapshots and inner layers, which have the same UUID as the volume itself.
volumes() {
    for block in /sys/class/block/*; do
        if [ -e "$block/dm" ]; then
            ! grep -q '^LVM-.*-' "$block/dm/uuid" || continue
            ! dmsetup table "$(cat "$block/dm/name")" | grep -q '^[0-9 ]* snapshot ' || continue
        fi
        echo "/dev/${block##*/}"
    done
}

# device_of NAME: prints the block devices that a root= or a line of fstab or crypttab names, and fails if there is none.
device_of() {
    case $1 in
        UUID=* | LABEL=* | PARTUUID=* | PARTLABEL=* | TYPE=*)
            volumes | xargs blkid -c /dev/null -o device -t "$1" | grep . ;;
        /dev/disk/by-uuid/*) device_of "UUID=${1##*/}" ;;
        /dev/disk/by-label/*) device_of "LABEL=${1##*/}" ;;
        *) [ -b "$1" ] && echo "$1" ;;
    esac 2>/dev/null
}

# Until the volumes that rd.luks.uuid= names are open, a plain disk could pass itself off as the root inside them.
named_volumes_are_open() {
    # shellcheck disable=SC2154  # mount-root sets luks_uuids
    for named in $luks_uuids; do
        [ -s "/asked/$named" ] || return
    done
}

activate_lvm() {
    device_of TYPE=LVM2_member >/dev/null && modprobe -q dm-mod &&
        lvm vgchange --sysinit --activate ay --quiet >/dev/null
}

is_there() {
    named_volumes_are_open && device_of "$1" >/dev/null
}

is_a_root() {
    mount -o ro "$1" /probe 2>/dev/null || return
    found=$(ls -d /probe/etc /probe/proc 2>/dev/null)
    umount /probe
    [ "$(echo "$found" | wc -l)" = 2 ]
}

# unlock NAME: asks on the console for the passphrase of one LUKS volume after another, until NAME is there.
unlock() {
    for volume in $(volumes); do
        uuid=$(cryptsetup luksUUID "$volume" 2>/dev/null) || continue
        [ ! -e "/asked/$uuid" ] || continue
        case $luks_uuids in '' | *"$uuid"*) ;; *) continue ;; esac
        touch "/asked/$uuid"
        opened=luks-$uuid
        cryptsetup open "$volume" "$opened" </dev/console >/dev/console 2>&1 || continue
        echo open >"/asked/$uuid"
        name_as_in_crypttab
        activate_lvm
        # The crypttab that gives a root its name is inside that root.
        if [ "${1%/*}" = /dev/mapper ] && [ ! -b "$1" ] && is_a_root "/dev/mapper/$opened"; then
            dmsetup rename "$opened" "${1##*/}"
        fi
        ! is_there "$1" || return 0
    done
    return 1
}

# find_volume NAME: prints the device. A disk may be slow to appear, so the first try asks for no passphrase.
find_volume() {
    case $1 in /dev/xvd*) device_of "$1"; return ;; esac
    activate_lvm
    is_there "$1" || { ! mkdir /asked 2>/dev/null && unlock "$1"; } || return
    found=$(device_of "$1" | xargs)
    case $found in *' '*) fail "several disks are $1 ($found); detach the copies, or name the device itself" ;; esac
    echo "$found"
}

# Gives the open LUKS volumes the names of the root's crypttab, or else systemd would try to open them again.
name_as_in_crypttab() {
    grep -sv '^[[:space:]]*#' /root/etc/crypttab | while read -r name source _; do
        uuid=$(cryptsetup luksUUID "$(device_of "$source")" 2>/dev/null) || continue
        [ ! -e "/dev/mapper/luks-$uuid" ] || [ -e "/dev/mapper/$name" ] || dmsetup rename "luks-$uuid" "$name"
    done
}

# The root's udev ignores a mapped device unless its database says that an earlier udev has seen the device come up.
hand_volumes_over() {
    [ -e /sys/block/dm-0 ] || return 0
    name_as_in_crypttab
    mkdir -p /root/run/udev/data
    for block in /sys/block/dm-*; do
        printf 'E:DM_UDEV_PRIMARY_SOURCE_FLAG=1\nE:DM_UDEV_RULES_VSN=2\n' >"/root/run/udev/data/b$(cat "$block/dev")"
    done
}
