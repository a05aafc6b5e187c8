# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# Part of mount-root: the disk from dom0 that holds the kernel's modules. docs/kernels.md describes its layout.

release=$(uname -r)

# link_modules FOLDER: makes FOLDER lead into a mount on FOLDER/kernel. depmod replaces these links with files when DKMS
# adds a module, and those files stay right, as a release never gets other modules. The mount point comes last, so a
# folder that has it is complete.
link_modules() {
    mkdir -p "$1" && chmod 700 "$1" || return
    for index in /disk/.index/*; do
        [ -f "$1/${index##*/}" ] || ln -sf "kernel/.index/${index##*/}" "$1/" || return
    done
    [ -L "$1/build" ] || ln -s kernel/.headers "$1/build" || return
    mkdir -p "$1/kernel"
}

# Removes the folders that link_modules made for other releases, unless something has been added to them.
unlink_other_releases() {
    for other in /root/lib/modules/*; do
        if [ "$(readlink "$other/modules.dep")" = kernel/.index/modules.dep ] && rmdir "$other/kernel"; then
            for link in "$other"/*; do
                case $(readlink "$link") in kernel/.*) rm "$link" ;; esac
            done
            rmdir "$other"
        fi
    done 2>/dev/null
}

# mount_modules DEVICE: from here on, Linux loads the drivers that the root needs from that disk.
mount_modules() {
    tries=30
    until [ -b "/dev/$1" ]; do
        [ $((tries -= 1)) -gt 0 ] || fail "there is no disk $1 with the modules; run 'xenveil protect' on the config again"
        sleep 1
    done
    mount -t erofs -o ro,nosuid,nodev "/dev/$1" /disk ||
        fail "$1 is not the modules' disk; run 'xenveil protect' on the config again"
    [ "$(cat /disk/.release)" = "$release" ] ||
        fail "$1 has the modules of Linux $(cat /disk/.release), not of $release; name the files of one build in the config"
    { link_modules "/lib/modules/$release" && mount -o bind /disk "/lib/modules/$release/kernel"; } ||
        fail "the modules cannot be set up; give the guest more memory"
}

# For a root that cannot take a new folder. The cover is read-only, or else a kernel that apt installs would vanish.
cover_modules() {
    mount -o bind /root/lib/modules /probe && mount -t tmpfs -o mode=755 modules /root/lib/modules || return
    for other in /probe/*/; do
        name=$(basename "$other")
        [ ! -d "$other" ] || [ "$name" = "$release" ] ||
            { mkdir "/root/lib/modules/$name" && mount -o bind "$other" "/root/lib/modules/$name"; } || return
    done
    # Given only the folder, mount would look for that spelling in /proc/mounts, and /lib is usually a link.
    umount /probe && link_modules "$folder" && mount -o remount,ro modules /root/lib/modules &&
        say "the root is full or read-only, so nothing can be added to /lib/modules until the next boot"
}

# hand_modules_over ACCESS: moves the mount into the root, which was mounted with this ACCESS and is left so.
hand_modules_over() {
    case $(readlink -f /root/lib) in
        /root/usr/*) grep -q ' /root/usr ' /proc/mounts && holder=/root/usr || holder=/root ;;
        /root/*) holder=/root ;;
        *) fail "the root's /lib is missing, or an absolute link; make it a folder, or a relative link" ;;
    esac
    folder=/root/lib/modules/$release
    if [ ! -d "$folder/kernel" ] || { [ ! -L "$folder/modules.dep" ] && [ ! -f "$folder/modules.dep" ]; }; then
        mount -o remount,rw "$holder" 2>/dev/null && unlink_other_releases
        link_modules "$folder" 2>/dev/null || cover_modules ||
            fail "the root has no /lib/modules, and is full or read-only; make that folder there"
        mount -o "remount,$1" "$holder" || fail "the root cannot be made $1 again; check its disk"
    fi
    { umount "/lib/modules/$release/kernel" && mount -o move /disk "$folder/kernel"; } ||
        fail "the modules cannot be mounted on /lib/modules/$release/kernel; make that a plain folder in the root"
}
