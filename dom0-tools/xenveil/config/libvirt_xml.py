# SPDX-License-Identifier: MIT
"""What libvirt's libxl driver makes of a domain's XML. The driver silently drops what it does not know."""

import re
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from .guest_config import PREFIX, ConfigError, Findings, GuestConfig, Text, foreign_character, names_protection, quoted

NAMESPACE = "http://libvirt.org/schemas/domain/xen/1.0"
DECLARATION = f"xmlns:xen='{NAMESPACE}'"
ARGUMENTS = f"{{{NAMESPACE}}}commandline/{{{NAMESPACE}}}arg"
TYPES = {"xenpvh": "pvh", "hvm": "hvm", "xen": "pv", "linux": "pv"}
MAX_DEPTH = 64


class Document:
    def __init__(self, data: bytes):
        self.lines: dict[Element, int] = {}
        # The offsets in the file of each element's start tag, and of its end tag if it has one.
        self.starts: dict[Element, int] = {}
        self.end_tags: dict[Element, int] = {}
        self._depth = 0
        self._builder = TreeBuilder()
        self._parser = expat.ParserCreate(namespace_separator="}")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._builder.data
        self._parser.EntityDeclHandler = self._refuse_entity
        try:
            self._parser.Parse(data, True)
        except expat.ExpatError as error:
            raise ConfigError(error.lineno, self._explain(error, data)) from None
        except (LookupError, ValueError):
            raise ConfigError(1, "the XML is in an encoding that cannot be read; save it as UTF-8") from None
        self.root = self._builder.close()

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        line = self._parser.CurrentLineNumber
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ConfigError(line, f"elements are nested beyond the limit of {MAX_DEPTH}; close some")
        element = self._builder.start("{" + name if "}" in name else name, attributes)
        self.lines[element], self.starts[element] = line, self._parser.CurrentByteIndex

    def _end(self, name: str) -> None:
        self._depth -= 1
        self.end_tags[self._builder.end("{" + name if "}" in name else name)] = self._parser.CurrentByteIndex

    def _refuse_entity(self, *_: object) -> None:
        raise ConfigError(self._parser.CurrentLineNumber, "the XML declares an entity; write its text out instead")

    def _explain(self, error: expat.ExpatError, data: bytes) -> str:
        reason = expat.ErrorString(error.code)
        if reason == expat.errors.XML_ERROR_UNBOUND_PREFIX:
            return f"this prefix is not declared; for xen:, add {DECLARATION} to <domain>"
        stray = data[max(self._parser.ErrorByteIndex, 0) :][:4].decode(errors="surrogateescape")[:1]
        return foreign_character(stray) or f"the XML is broken here: {reason}"

    def text(self, path: str) -> Text | None:
        element = self.root.find(path)
        value = "" if element is None else "".join(element.itertext())
        return Text(value, self.lines[element]) if element is not None and value else None


def _type(document: Document) -> str:
    text = document.text("os/type")
    if not text and document.text("bootloader"):
        return "pv"
    if not text or text.value not in TYPES:
        found = f"refuses the type {quoted(text.value)}" if text else "needs a type"
        raise ConfigError(text.line if text else None, f"libvirt {found}; write <os><type>xenpvh</type>")
    return TYPES[text.value]


def _unit_size(unit: str) -> int | None:
    if unit in ("b", "byte", "bytes"):
        return 1
    match = re.fullmatch("([kmgtpe])(|ib|b)", unit)
    return (1000 if match[2] == "b" else 1024) ** int("kmgtpe".index(match[1]) + 1) if match else None


def _memory_mb(document: Document) -> int:
    sizes = []
    for element in document.root.find("memory"), document.root.find("currentMemory"):
        if element is not None:
            number = re.fullmatch(r"\s*\+?(\d{1,19})", element.text or "", re.A)
            unit = _unit_size(element.get("unit", "k").lower() or "k")
            if not number or not unit:
                raise ConfigError(
                    document.lines[element], f"libvirt refuses this size; write <{element.tag} unit='MiB'>1024<"
                )
            sizes.append(-(-int(number[1]) * unit >> 20))
    if not any(sizes):
        raise ConfigError(None, "libvirt needs the guest's memory; add <memory unit='MiB'>1024</memory>")
    return min(filter(None, sizes))


def _arguments(document: Document, findings: Findings) -> list[Text]:
    arguments = document.root.findall(ARGUMENTS)
    # What is under <metadata> belongs to other tools, whatever its name.
    heeded = {*arguments, *document.root.findall("metadata//*")}
    for element, line in document.lines.items():
        tag = element.tag.rpartition("}")[2]
        if element not in heeded and (names_protection(tag) or element.get("value", "").startswith(PREFIX)):
            findings.error(
                f"libvirt drops this <{tag[:40]}>; a setting is <xen:arg value='{PREFIX}KEY=VALUE'/> in a "
                f"<xen:commandline> directly under <domain {DECLARATION}>",
                line,
            )
    for element in arguments:
        if "value" not in element.attrib:
            findings.error("libvirt refuses a <xen:arg> without value='...'; add it", document.lines[element])
    return [Text(element.get("value", ""), document.lines[element]) for element in arguments]


def read(data: bytes, findings: Findings) -> GuestConfig:
    document = Document(data)
    root = document.root
    if root.tag != "domain" or root.get("type") != "xen":
        raise ConfigError(document.lines[root], "this is no Xen guest; its XML starts with <domain type='xen'>")
    name = document.text("name")
    if not name:
        findings.error("libvirt refuses a guest without a name; add <name>")
    config = GuestConfig(
        format="libvirt",
        name=name.value if name else "",
        type=_type(document),
        memory_mb=_memory_mb(document),
        kernel=document.text("os/kernel"),
        ramdisk=document.text("os/initrd"),
        cmdline=document.text("os/cmdline"),
        bootloader=document.text("bootloader"),
        extra=_arguments(document, findings),
        disks=[target.get("dev", "") for target in root.findall("devices/disk/target")],
        has_pci=root.find("devices/hostdev[@type='pci']") is not None,
        no_hap=root.find("features/hap[@state='off']") is not None,
    )
    if config.type == "pvh" and not config.kernel and not config.bootloader:
        findings.error("a PVH guest has nothing to boot; add <os><kernel> or <bootloader>")
    if config.type == "hvm":
        sizes = (model.get("vram", "") for model in root.findall("devices/video/model"))
        config.video_mb = next((int(size) >> 10 for size in sizes if re.fullmatch("[0-9]{1,10}", size)), 0)
        ways = {"os/loader[@type='pflash']": "<loader>", "os[@firmware='efi']": "firmware='efi'"}
        config.firmware = " and ".join(words for path, words in ways.items() if root.findall(path)) or None
    cpu = root.find("cpu[@mode='host-passthrough']")
    if cpu is not None and not any(
        feature.get("policy") in ("disable", "forbid") for feature in cpu.findall("feature[@name='vmx']")
    ):
        findings.unknown(
            "whether libvirt's libxl.conf has nested_hvm = 1, which with this <cpu> rules out khide; "
            "add <feature policy='disable' name='vmx'/> to be sure",
            document.lines[cpu],
        )
    return config
