# SPDX-License-Identifier: MIT
"""Calls the C by which xl and libxl refuse a guest: settings.h, obstacles.h and require.h in hv/kaslr-loader.

The tests hold these definitions against those headers. An obstacle is a cause with its remedy, or None.
"""

import ctypes
import os
from ctypes import Structure, byref, c_bool, c_char, c_char_p, c_uint, c_uint32
from typing import Any

from .. import LAYERS
from ..kernel import loader

COMPLAINT_SIZE = 256
TYPES = ("pv", "pvshim", "pvh", "hvm")
HOSTS = ("ready", "no_vmx", "no_hap", "no_exec_only", "no_altp2m", "no_mbec", "stock_xen", "other_version")
# These layers have all the obstacles of KHide.
ON_KHIDE = ("khide", "integrity")


class Settings(Structure):
    _fields_ = (
        ("kaslr", c_bool),
        ("shuffle", c_bool),
        ("khide", c_bool),
        ("integrity", c_bool),
        ("khide_mb", c_uint32),
    )

    @property
    def layers(self) -> list[str]:
        keys = {"kaslr": self.kaslr, "fgkaslr": self.shuffle, "khide": self.khide, "integrity": self.integrity}
        return [name for name, on in keys.items() if on]


class Config(Structure):
    _fields_ = (
        ("type", c_uint),
        *((name, c_bool) for name in ("names_kernel", "no_hap", "nested_hvm", "altp2m", "altp2mhvm")),
        ("firmware", c_char_p),
    )


class Demands(Structure):
    _fields_ = (
        ("required", c_bool * len(LAYERS)),
        ("switched_off", c_bool * len(LAYERS)),
        ("any", c_bool),
        ("unknown", c_char * 32),
    )


class Guest(Structure):
    _fields_ = tuple((name, c_bool) for name in ("pv", "hvm", "kaslr", "shuffle", "khide", "integrity"))


def call(name: str, result: type | None, *arguments: object) -> Any:
    function = loader._library()[name]
    function.restype = result
    return function(*arguments)


def _obstacle(name: str, *arguments: object) -> str | None:
    text: bytes | None = call(name, c_char_p, *arguments)
    return text.decode() if text else None


def default_settings() -> Settings:
    settings = Settings()
    call("xenveil_default_settings", None, byref(settings))
    return settings


def apply_setting(settings: Settings, argument: str) -> str | None:
    """Returns libxl's complaint if it refuses this argument of the device model."""
    complaint, text = ctypes.create_string_buffer(COMPLAINT_SIZE), os.fsencode(argument)
    applied = call("xenveil_apply_setting", c_bool, complaint, byref(settings), text)
    refused = not applied or call("xenveil_is_stray_setting", c_bool, complaint, text)
    return complaint.value.decode() if refused else None


def setting_is_off(argument: str) -> bool:
    return bool(call("xenveil_setting_is_off", c_bool, os.fsencode(argument)))


def complete_settings(settings: Settings, config: Config) -> Settings:
    """Returns a copy in which what the settings imply for this guest is on too."""
    complete = Settings.from_buffer_copy(settings)
    call("xenveil_complete_settings", None, byref(complete), byref(config))
    return complete


def settings_obstacle(settings: Settings, layer: str) -> str | None:
    return _obstacle("xenveil_integrity_settings_obstacle", byref(settings)) if layer == "integrity" else None


def config_obstacle(config: Config, layer: str) -> str | None:
    buffer = ctypes.create_string_buffer(COMPLAINT_SIZE)
    return _obstacle("xenveil_config_obstacle", buffer, byref(config), layer in ON_KHIDE)


def host_obstacle(support: str, layer: str) -> str | None:
    if layer == "integrity":
        return _obstacle("xenveil_integrity_host_obstacle", HOSTS.index(support))
    return _obstacle("xenveil_host_obstacle", HOSTS.index(support), layer == "khide")


def kernel_obstacle(image: loader.Image, layer: str) -> str | None:
    obstacle = _obstacle("xenveil_kernel_obstacle", c_uint32(image.layers), layer in ON_KHIDE)
    if not obstacle and layer == "integrity":
        return _obstacle("xenveil_integrity_kernel_obstacle", c_uint32(image.layers))
    return obstacle


def entry_obstacle(config: Config, has_pvh_entry: bool) -> str | None:
    return _obstacle("xenveil_entry_obstacle", config.type, has_pvh_entry)


def read_demands(cmdline: bytes) -> Demands:
    demands = Demands()
    call("kaslr_read_demands", None, byref(demands), cmdline)
    return demands


def layer_obstacle(layer: str, demands: Demands, config: Config, settings: Settings, image: loader.Image) -> str | None:
    """Why libxl would refuse this guest if xenveil.require= named the layer."""
    kind = TYPES[config.type]
    keys = settings.kaslr, settings.shuffle, settings.khide, settings.integrity
    guest = Guest(kind in ("pv", "pvshim"), kind == "hvm", *keys)
    return _obstacle("kaslr_layer_obstacle", LAYERS.index(layer), byref(demands), byref(guest), byref(image))
