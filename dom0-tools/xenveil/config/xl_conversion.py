# SPDX-License-Identifier: MIT
"""Makes an xl config a protected one."""

from .. import XenveilError
from . import conversion
from .conversion import Wishes
from .guest_config import GuestConfig
from .protection import ON_CRASH
from .xl_editor import XlEditor
from .xl_syntax import Value, string

# These choose another way to boot than with the kernel that the config names.
OTHER_BOOTS = ("bootloader", "bootloader_args", "firmware")
OTHER_FIRMWARE = ("bios", "bios_path_override")


def _items(value: Value | None) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _put_modules_disk(editor: XlEditor, config: GuestConfig, wanted: str) -> None:
    """The disk gets a line of its own, so that the operator's list stays as it is written."""
    if wanted in _items(editor.value("disk")):
        return
    for assignment in reversed(editor.assignments("disk")):
        specs = _items(assignment.value)
        if any(conversion.is_modules_disk(config, spec) for spec in specs):
            if len(specs) > 1:
                raise XenveilError(f"line {assignment.line} has the modules' disk of another kernel; remove that disk")
            editor.drop(assignment)
    editor.add_line(f"disk {'+=' if editor.assignments('disk') else '='} [{string(wanted)}]")


def _put_cmdline(editor: XlEditor, config: GuestConfig, cmdline: str) -> None:
    """xl takes cmdline, or else joins root and extra. A config keeps the form that it has, where that can say it."""
    if config.cmdline and config.cmdline.value == cmdline:
        return
    root = editor.value("root")
    start = f"root={' '.join(root.split())} " if isinstance(root, str) else ""
    if editor.assignments("cmdline") or not (start or editor.assignments("extra")):
        editor.set("cmdline", cmdline)
    elif cmdline.startswith(start):
        editor.set("extra", cmdline.removeprefix(start))
    else:
        editor.remove("root")
        editor.set("extra", cmdline)


def convert(data: bytes, config: GuestConfig, wishes: Wishes) -> bytes:
    editor = XlEditor(data)
    disks = [spec for spec in _items(editor.value("disk")) if not conversion.is_modules_disk(config, spec)]
    change = conversion.plan(config, wishes, disks)

    editor.remove(*OTHER_BOOTS, *(OTHER_FIRMWARE if config.firmware else ()))
    if change.to_pvh:
        editor.remove("builder", "pvshim")
        editor.set("type", "pvh")
    editor.set("kernel", change.kernel)
    editor.set("ramdisk", change.ramdisk)
    _put_cmdline(editor, config, change.cmdline)
    spec = f"vdev={change.modules_device},access=ro,format=raw,target={change.modules_image}"
    _put_modules_disk(editor, config, spec)
    editor.set("kaslr", change.protection.kaslr)
    editor.set("khide", change.protection.khide)
    editor.set("integrity", change.protection.integrity)
    if not str(editor.value("on_crash")).endswith(ON_CRASH):
        editor.set("on_crash", ON_CRASH)
    return editor.data
