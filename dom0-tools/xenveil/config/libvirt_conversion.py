# SPDX-License-Identifier: MIT
"""Makes a libvirt domain a protected one."""

from xml.sax.saxutils import escape

from . import conversion
from .conversion import Conversion, Wishes
from .guest_config import PREFIX, GuestConfig
from .libvirt_xml import ARGUMENTS, DECLARATION, NAMESPACE
from .protection import ON_CRASH
from .xml_editor import XmlEditor

COMMANDLINE = f"{{{NAMESPACE}}}commandline"


def _attribute(text: str) -> str:
    return "'{}'".format(escape(text, {"'": "&apos;"}))


def _put_text(editor: XmlEditor, path: str, text: str) -> None:
    if [each.text for each in editor.find(path)[:1]] != [text]:
        tag = path.rpartition("/")[2]
        editor.put(path, f"<{tag}>{escape(text)}</{tag}>")


def _put_settings(editor: XmlEditor, config: GuestConfig, change: Conversion) -> None:
    """Each new element declares its prefix, so that it means the same whatever the file's other prefixes are."""
    protection = change.protection
    for key, value in ("kaslr", protection.kaslr), ("khide", protection.khide), ("integrity", protection.integrity):
        wanted = f"{PREFIX}{key}={value}"
        present = [text for text, _ in config.extra if text.partition("=")[0] == PREFIX + key]
        if present == [wanted]:
            continue
        while stale := [each for each in editor.find(ARGUMENTS) if each.get("value") in present]:
            editor.drop(stale[0])
        if not editor.find(COMMANDLINE):
            editor.append(".", f"<xen:commandline {DECLARATION}>\n</xen:commandline>")
        declared = b"<xen:commandline" in editor.data
        editor.append(COMMANDLINE, f"<xen:arg {'' if declared else DECLARATION + ' '}value='{wanted}'/>")


def _put_modules_disk(editor: XmlEditor, change: Conversion, earlier: list[int]) -> None:
    if len(earlier) == 1:
        path = f"devices/disk[{earlier[0]}]"
        sources, targets = editor.find(f"{path}/source"), editor.find(f"{path}/target[@dev='{change.modules_device}']")
        if sources[0].get("file") == change.modules_image and targets and editor.find(f"{path}/readonly"):
            return
    for position in reversed(earlier):
        editor.drop(editor.find(f"devices/disk[{position}]")[0])
    if not editor.find("devices"):
        editor.append(".", "<devices>\n</devices>")
    lines = (
        "<driver name='phy' type='raw'/>",
        f"<source file={_attribute(change.modules_image)}/>",
        f"<target dev='{change.modules_device}' bus='xen'/>",
        "<readonly/>",
    )
    editor.append(
        "devices", "".join(["<disk type='file' device='disk'>", *(f"\n  {each}" for each in lines), "\n</disk>"])
    )


def convert(data: bytes, config: GuestConfig, wishes: Wishes) -> bytes:
    editor, names, earlier = XmlEditor(data), [], []
    for position, disk in enumerate(editor.find("devices/disk"), 1):
        text = " ".join(each.get("file", "") + each.get("dev", "") for each in disk)
        if conversion.is_modules_disk(config, text):
            earlier.append(position)
        else:
            names += [each.get("dev", "") for each in disk.findall("target")]
    change = conversion.plan(config, wishes, names)

    if not editor.find("os"):
        editor.append(".", "<os>\n</os>")
    if change.to_pvh:
        editor.put("os/type", "<type arch='x86_64' machine='xenpvh'>xenpvh</type>")
    editor.remove("bootloader", "bootloader_args")
    if config.firmware:
        editor.remove("os/loader", "os/nvram", "os/firmware")
        editor.remove_attribute("os", "firmware")
    for path, text in ("os/kernel", change.kernel), ("os/initrd", change.ramdisk), ("os/cmdline", change.cmdline):
        _put_text(editor, path, text)
    if not any((each.text or "").endswith(ON_CRASH) for each in editor.find("on_crash")[:1]):
        _put_text(editor, "on_crash", ON_CRASH)
    _put_modules_disk(editor, change, earlier)
    _put_settings(editor, config, change)
    return editor.data
