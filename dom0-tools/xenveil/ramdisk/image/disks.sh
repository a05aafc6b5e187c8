# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# Part of block: finds a physical disk by its serial number. Linux numbers disks in the order in which they answer, and
# a label or a UUID is whatever a client has written.

BY_SERIAL=/dev/disk/by-serial

# serial_of /sys/block/NAME
serial_of() {
    place=$(readlink -f "$1/device")
    if [ -e "$1/nsid" ]; then
        unit=$(sed 's/^1$//; s/^./-n&/' "$1/nsid")
        serial=$(cat "$place/serial")
    else
        unit=$(echo "${place##*:}" | sed 's/^0$//; s/^./-lun&/')
        case $place in
            */usb[0-9]*) serial=$(cat "${place%/*/host[0-9]*}/serial") ;;
            *) serial=$(tail -c +5 "$place/vpd_pg80") ;;
        esac
    fi 2>/dev/null
    serial=$(echo "$serial" | LC_ALL=C sed 's/^ *//; s/ *$//; s/[^A-Za-z0-9._-]/_/g' | head -n 1 | cut -c1-100)
    echo "${serial:+$serial$unit}"
}

# Prints "DEVICE PATH" for each physical disk.
physical_disks() {
    for disk in /sys/block/sd* /sys/block/nvme*; do
        [ ! -b "/dev/${disk##*/}" ] || echo "/dev/${disk##*/} $BY_SERIAL/$(serial_of "$disk")"
    done
}

# QEMU's emulated IDE controller, whose driver is ata_piix, has no disk of the machine's.
count_controllers() {
    for controller in /sys/bus/pci/devices/*; do
        ! grep -qs ^0x01 "$controller/class" || grep -qsx 0x7010 "$controller/device" || echo
    done | wc -l
}

# Sets "target" to the device that it stands for, unless that could be another client's disk.
find_disk() {
    disks=$(physical_disks)
    known=$(echo "$disks" | sed -n 's|^.*/\(..*\)$|\1|p' | xargs)
    case $target in
        "$BY_SERIAL"/?*)
            whole=${target%-part[0-9]*}
            found=$(echo "$disks" | whole=$whole awk '$2 == ENVIRON["whole"] { print $1 }' | xargs)
            [ "$found" ] || refuse "no disk has the serial number ${whole##*/}; there are: ${known:-none}"
            [ "${found#* }" = "$found" ] || refuse "several disks have the serial number ${whole##*/}; unplug one"
            case $found in *[0-9]) infix=p ;; *) infix= ;; esac
            if [ "$whole" = "$target" ]; then target=$found; else target=$found$infix${target##*-part}; fi
            ;;
        *)
            { [ "$(echo "$disks" | wc -l)" = 1 ] && [ "$(count_controllers)" -le 1 ]; } ||
                refuse "$target could be any disk; write target=$BY_SERIAL/SERIAL, with one of: ${known:-none}"
            ;;
    esac
}
