# SPDX-License-Identifier: MIT
"""The emulated machines: what each needs, and its command line.

An emulator runs in the lab's scratch folder and is given only relative names,
so that no path of the user's has to survive its quoting rules.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .build import built, built_like
from .common import EMULATED_QEMU, INSTALL_HINT, LabError, tool
from .devices import PciDevice
from .dom0_disk import ROOT_LABEL
from .initrd import Kernel, make_initrd

HOSTS = ("intel", "amd", "kvm")
MAX_CPUS = 8
FIRST_SLOT, MAX_DEVICES = 0x10, 12
MEMORY_RANGE = range(1024, 16 * 1024 + 1)
# If the machine has more memory than this, Bochs keeps the rest in a file.
BOCHS_MAX_RESIDENT_MB = 2048

# Without eager-fpu, guests' processes crash at random on QEMU.
XEN_ARGS = (
    "console=com1 com1=115200 dom0_mem=640M,max:640M dom0_max_vcpus=1 bootscrub=0 noreboot "
    "spec-ctrl=no,eager-fpu xpti=0 altp2m=1"
)
# On Bochs, the first VMLAUNCH fails without apicv=0. Without cpuidle=0, idle CPUs use MWAIT and keep waking each other.
BOCHS_QUIRKS = "apicv=0 cpuidle=0 no-real-mode"
DOM0_ARGS = f"console=hvc0 quiet root=LABEL={ROOT_LABEL} mitigations=off"

# QEMU passes MSI-X through /dev/mem, which xenveil's kernel lacks. So a host with devices runs Debian's, with these.
PASSTHROUGH_DRIVERS = (
    *("crc32c_generic", "ahci", "sd_mod", "loop", "bridge", "tun", "e1000e"),
    *("xenfs", "xen-evtchn", "xen-gntdev", "xen-netback", "xen-pciback"),
)

# These MSRs are MCG_CAP (two banks, and software recovery), MCG_STATUS, and the registers of both banks.
MACHINE_CHECK_MSRS = {0x179: 1 << 24 | 2, 0x17A: 0, **dict.fromkeys(range(0x400, 0x408), 0)}


@dataclass(frozen=True)
class Machine:
    """The hardware and the Xen of a Host."""

    host: str = "intel"
    cpus: int = 1
    # Whether to boot Debian's unpatched Xen and toolstack.
    stock: bool = False
    # A raw image, which dom0 sees as /dev/lab-disk and writes to in place.
    disk: Path | None = None
    # More words for Xen's command line. They come last, and so override the lab's own.
    xen_args: Sequence[str] = ()
    # A gzipped hypervisor to boot in place of the build's.
    hypervisor: Path | None = None
    # Whether dom0 has what HVM guests need.
    hvm: bool = False
    # Whether the intel host has machine-check banks, which Xen needs in order to inject memory errors.
    machine_check: bool = False
    # The machine's memory in MiB. dom0 takes 640 of them, unless xen_args has dom0_mem=.
    memory: int = 2048
    # Whether `disk` boots, through its own boot loader. Its dom0 must then start the lab's agent.
    boots_disk: bool = False
    # Devices to pass through. With any, the amd host has an IOMMU, and dom0 has what HVM guests need.
    devices: Sequence[PciDevice] = ()

    def check(self) -> None:
        if self.host not in HOSTS:
            raise LabError(f"there is no host {self.host!r}: choose from {', '.join(HOSTS)}")
        if self.memory not in MEMORY_RANGE:
            raise LabError(f"cannot emulate {self.memory} MiB of memory: use {MEMORY_RANGE[0]} to {MEMORY_RANGE[-1]}")
        if isinstance(self.xen_args, str) or not all(map(_is_plain_word, self.xen_args)):
            raise LabError(f"cannot put {self.xen_args!r} on Xen's command line: give a list of plain words")
        if not 1 <= self.cpus <= MAX_CPUS:
            raise LabError(f"cannot emulate {self.cpus} CPUs: use 1 to {MAX_CPUS}")
        if self.host == "kvm":
            _check_kvm()
        if self.devices and self.host != "amd":
            raise LabError(f"the {self.host} host has no IOMMU: use the amd host for devices")
        if len(self.devices) > MAX_DEVICES:
            raise LabError(f"cannot emulate {len(self.devices)} devices: use up to {MAX_DEVICES}")
        for image in (image for device in self.devices for image in device.images()):
            _check_disk(image)
        if self.disk:
            _check_disk(self.disk)
        elif self.boots_disk:
            raise LabError("there is no disk to boot: name one with disk=")

    @property
    def pci(self) -> list[str]:
        """The addresses of the devices, as xl takes them."""
        return [f"00:{FIRST_SLOT + number:02x}.0" for number in range(len(self.devices))]

    def _device_arguments(self, scratch: Path) -> Iterator[str]:
        if self.devices:
            # QEMU wants the IOMMU to be made before every device that is behind it.
            yield from "-machine q35 -vga none -device amd-iommu,intremap=on".split()
        for number, device in enumerate(self.devices):
            name = f"device{number}"
            for index, image in enumerate(device.images()):
                (scratch / f"{name}-{index}.img").symlink_to(image.resolve())
                yield from ("-drive", f"if=none,format=raw,id={name}-{index},file={name}-{index}.img")
            yield from device.arguments(name, f"{FIRST_SLOT + number:#x}")

    @property
    def boot_estimate(self) -> int:
        return 15 + 5 * self.cpus if self.host == "intel" else 15

    def prepare(self, scratch: Path, control_tty: str) -> list[str]:
        """Writes the boot files, and returns the emulator's command line."""
        usual = "lab/stock-xen/boot/xen-*-amd64.gz" if self.stock else "xen/boot/xen.gz"
        (scratch / "boot").mkdir()
        (scratch / "boot/xen").write_bytes(tool("gzip", "-dc", "--", self.hypervisor or built_like(usual)))
        kernel, drivers = (Kernel("debian-dom0"), PASSTHROUGH_DRIVERS) if self.devices else (Kernel(), ())
        shutil.copy(kernel.folder / "vmlinuz", scratch / "boot")
        make_initrd(scratch / "boot/initrd", kernel.drivers("ext4", "xen-blkback", *drivers))
        if self.disk:
            (scratch / "user.img").symlink_to(self.disk.resolve())
        return (self._bochs if self.host == "intel" else self._qemu)(scratch, control_tty)

    @property
    def _disks(self) -> list[str]:
        """The images in the scratch folder. The firmware can boot only the first."""
        images = ["dom0.img", "user.img"] if self.disk else ["dom0.img"]
        return images[::-1] if self.boots_disk else images

    def _xen_args(self, quirks: str) -> str:
        return " ".join([XEN_ARGS, quirks, *self.xen_args])

    def _bochs(self, scratch: Path, control_tty: str) -> list[str]:
        syslinux = Path("/usr/lib/syslinux/modules/bios")
        for path in (
            Path("/usr/lib/ISOLINUX/isolinux.bin"),
            *(syslinux / f"{name}.c32" for name in ("ldlinux", "libcom32", "mboot")),
        ):
            if not path.exists():
                raise LabError(f"{path} is missing: {INSTALL_HINT}")
            shutil.copy(path, scratch / "boot")
        (scratch / "boot/isolinux.cfg").write_text(
            "default xen\nlabel xen\n kernel mboot.c32\n"
            f" append xen {self._xen_args(BOCHS_QUIRKS)} --- vmlinuz {DOM0_ARGS} --- initrd\n"
        )
        tool(
            *"xorriso -as mkisofs -quiet -o boot.iso -b isolinux.bin -c boot.cat".split(),
            *"-no-emul-boot -boot-load-size 4 -boot-info-table boot".split(),
            cwd=scratch,
        )
        # At this rate one instruction takes one nanosecond, which is how the benchmarks count them.
        config = [
            f"cpu: model=corei7_skylake_x, count={self.cpus}, ips=1000000000, reset_on_triple_fault=0",
            f"memory: guest={self.memory}, host={min(self.memory, BOCHS_MAX_RESIDENT_MB)}",
            "romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot",
            "vgaromimage: file=/usr/share/vgabios/vgabios.bin",
            *(f"ata{bus}-master: type=disk, path={image}, mode=flat" for bus, image in enumerate(self._disks)),
            "ata1-slave: type=cdrom, path=boot.iso, status=inserted",
            "boot: disk" if self.boots_disk else "boot: cdrom",
            "clock: sync=none, time0=utc",
            "display_library: nogui",
            "com1: enabled=1, mode=file, dev=console.log",
            f"com2: enabled=1, mode=term, dev={control_tty}",
            "log: -",
            "info: action=ignore",
            "error: action=ignore",
            "panic: action=fatal",
        ]
        if self.machine_check:
            (scratch / "msrs").write_text(
                "".join(f"{index:x} 0 0 {value:x} 0 0 0 0\n" for index, value in MACHINE_CHECK_MSRS.items())
            )
            config.append("cpu: msrs=msrs")
        (scratch / "bochsrc").write_text("\n".join(config) + "\n")
        return [str(built("lab/bochs/bochs")), "-q", "-f", "bochsrc"]

    def _qemu(self, scratch: Path, control_tty: str) -> list[str]:
        # QEMU's MWAIT faults in Xen's idle loop, its XSAVEC makes Linux warn, and its SMAP trips PV dom0.
        # It does not intercept a guest's XSETBV, so Xen would take AVX away again at the next context switch.
        qemu, accel, cpu, quirks = (
            ("qemu-system-x86_64", "kvm", "host", "")
            if self.host == "kvm"
            else (EMULATED_QEMU, "tcg,thread=single", "EPYC,-rdtscp,-monitor,-xsavec,-avx,-avx2,-fma,-f16c", "smap=hvm")
        )
        # The lab's own disk is thrown away, so it need not survive a crash of this machine.
        drives = (
            f"file={image},format=raw,index={2 * bus}{',cache=unsafe' * (image == 'dom0.img')}"
            for bus, image in enumerate(self._disks)
        )
        xen = (
            "-kernel",
            "boot/xen",
            "-append",
            self._xen_args(quirks),
            "-initrd",
            f"boot/vmlinuz {DOM0_ARGS},boot/initrd",
        )
        return [
            *f"{qemu} -accel {accel} -cpu {cpu} -smp {self.cpus} -m {self.memory}".split(),
            *"-display none -monitor none -nic none -no-reboot -serial file:console.log".split(),
            *f"-chardev serial,id=control,path={control_tty} -serial chardev:control".split(),
            *self._device_arguments(scratch),
            *(word for drive in drives for word in ("-drive", drive)),
            *(() if self.boots_disk else xen),
        ]


def _is_plain_word(word: str) -> bool:
    """On the intel host, the boot loader takes "---" for the end of Xen's command line."""
    return word.isprintable() and "---" not in word


def _check_kvm() -> None:
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise LabError("cannot open /dev/kvm: join the kvm group, or use --host intel")
    switches = Path("/sys/module").glob("kvm_*/parameters/nested")
    if not any(switch.read_text().strip() in ("Y", "1") for switch in switches):
        raise LabError("KVM here has no nested virtualization: load kvm_intel with nested=1, or use --host intel")


def _check_disk(disk: Path) -> None:
    if not disk.is_file():
        raise LabError(f"the disk image {str(disk)!r} is not a file: create it with 'truncate -s 1G'")
    if not os.access(disk, os.R_OK | os.W_OK):
        raise LabError(f"the disk image {str(disk)!r} is not writable: change its mode, or use a copy")
    size = disk.stat().st_size
    if size < 1 << 20 or size % 512:
        raise LabError(f"the disk image {str(disk)!r} has {size} bytes: make it 1 MiB or more, in whole sectors")
