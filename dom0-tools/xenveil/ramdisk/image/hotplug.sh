# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# For the scripts that "xl devd" runs. They stand in for Xen's own, which need bash, take a hundred processes for
# one device, and outside dom0 cannot tell two clients of a disk apart.
export PATH=/usr/bin

setting() {
    xenstore-read "$XENBUS_PATH/$1" 2>/dev/null
}

refuse() {
    echo "$XENBUS_PATH: $*" >&2
    xenstore-write "$XENBUS_PATH/hotplug-error" "$*" "$XENBUS_PATH/hotplug-status" error
    exit 1
}
