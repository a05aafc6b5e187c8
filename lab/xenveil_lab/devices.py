# SPDX-License-Identifier: MIT
"""QEMU's PCI devices, which a host with an IOMMU can pass through to its guests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


def _quoted(value: str) -> str:
    return value.replace(",", ",,")


class PciDevice:
    """Derive from this for another of QEMU's devices."""

    def images(self) -> Sequence[Path]:
        """Raw images that the device writes to in place. QEMU knows them as the drives NAME-0, NAME-1 and so on."""
        return ()

    def arguments(self, name: str, slot: str) -> Iterator[str]:
        """Yields the words for QEMU's command line. The name is this device's alone, and the slot is for addr=."""
        raise NotImplementedError


@dataclass(frozen=True)
class NetworkCard(PciDevice):
    """All cards of a host are on one hub, which leads nowhere else."""

    model: str = "e1000e"

    def arguments(self, name: str, slot: str) -> Iterator[str]:
        yield from ("-netdev", f"hubport,id={name},hubid=0")
        yield from ("-device", f"{_quoted(self.model)},netdev={name},addr={slot},romfile=")


@dataclass(frozen=True)
class NvmeDisk(PciDevice):
    image: Path
    serial: str = "1"

    def images(self) -> Sequence[Path]:
        return [self.image]

    def arguments(self, name: str, slot: str) -> Iterator[str]:
        yield from ("-device", f"nvme,drive={name}-0,serial={_quoted(self.serial)},addr={slot}")


@dataclass(frozen=True)
class UsbController(PciDevice):
    """An xHCI controller. The disks' serial numbers count from 1, and the adapter's cable leads to dom0's ttyS2."""

    disks: Sequence[Path] = ()
    keyboard: bool = False
    serial_adapter: bool = False

    def images(self) -> Sequence[Path]:
        return self.disks

    def arguments(self, name: str, slot: str) -> Iterator[str]:
        devices = [f"usb-storage,drive={name}-{index},serial={index + 1}" for index in range(len(self.disks))]
        devices += ["usb-kbd"] * self.keyboard
        if self.serial_adapter:
            yield from ("-chardev", f"socket,id={name}-near,path={name}.socket,server=on,wait=off")
            yield from ("-chardev", f"socket,id={name}-far,path={name}.socket")
            # The usual interrupt of the third port is that of Xen's console.
            yield from ("-device", f"isa-serial,chardev={name}-far,index=2,irq=6")
            devices.append(f"usb-serial,chardev={name}-near,always-plugged=on")
        yield from ("-device", f"qemu-xhci,id={name},addr={slot}")
        for device in devices:
            yield from ("-device", f"{device},bus={name}.0")
