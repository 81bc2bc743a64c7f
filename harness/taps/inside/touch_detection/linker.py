"""Finds the slots through which the loaded shared libraries call other libraries, and redirects them.

The dynamic linker writes the address of each imported function into a slot, in the global offset table or in
the library's data. See elf(5). This module is for glibc on x86-64.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any, NamedTuple

_LINK_MAP = struct.Struct("QQQ")
"""The start of `struct link_map`: the load address, the name and the dynamic section."""
_DYNAMIC_ENTRY, _RELOCATION, _SYMBOL = struct.Struct("qQ"), struct.Struct("QIIq"), struct.Struct("I2xH16x")
_PLTRELSZ, _STRTAB, _SYMTAB, _RELA, _RELASZ, _JMPREL, _RELACOUNT = 2, 5, 6, 7, 8, 23, 0x6FFFFFF9
_ADDRESS_RELOCATIONS = (1, 6, 7)
"""R_X86_64_64, R_X86_64_GLOB_DAT and R_X86_64_JUMP_SLOT."""
_RTLD_DL_LINKMAP = 2
_RETURN_LOADS = bytes.fromhex("f30f1efa 8b4720 c3")
"""`endbr64; mov eax, [rdi+32]; ret`: a callback for `dl_iterate_phdr` that stops it with `dlpi_adds`.

A callback in Python would wait for the interpreter's lock while it holds the linker's.
"""
_ADDRESS, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_PROTOTYPES = {
    "mmap": (_ADDRESS, _ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long),
    "mprotect": (_INT, _ADDRESS, _SIZE, _INT),
    "dlopen": (_ADDRESS, _ADDRESS, _INT),
    "dlsym": (_ADDRESS, _ADDRESS, ctypes.c_char_p),
    "dladdr1": (_INT, _ADDRESS, _ADDRESS, _ADDRESS, _INT),
    "dl_iterate_phdr": (_INT, _ADDRESS, _ADDRESS),
}


class Region(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    permissions: str
    path: str


class Memory:
    """This process's mappings, as they were when the object was made."""

    def __init__(self) -> None:
        self.regions = []
        with open("/proc/self/maps", "rb") as maps:
            for line in maps.read().splitlines():
                span, permissions, _, _, _, *path = os.fsdecode(line).split(None, 5)
                start, _, end = span.partition("-")
                self.regions.append(Region(int(start, 16), int(end, 16), permissions, "".join(path)))
        self._starts = [region.start for region in self.regions]

    def region_at(self, address: int) -> Region:
        """Return the region that holds a mapped address."""
        return self.regions[bisect_right(self._starts, address) - 1]

    def store(self, slot: int, address: int) -> None:
        """Write to a slot, which the linker may have made read-only."""
        page = slot - slot % mmap.PAGESIZE
        _protect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.c_uint64.from_address(slot).value = address
        if "w" not in self.region_at(slot).permissions:
            _protect(page, mmap.PAGESIZE, mmap.PROT_READ)


class Library(NamedTuple):
    """A shared library that can no longer be unloaded."""

    path: str
    handle: int
    base: int
    dynamic_section: int

    def imports(self, names: Collection[str], memory: Memory) -> Iterator[tuple[str, int, int]]:
        """Yield the name, the slot and the address of each of these functions that the library imports."""
        for name, slot in self._slots():
            if name not in names or slot % 8 or "x" in memory.region_at(slot).permissions:
                continue
            address = ctypes.c_uint64.from_address(slot).value
            if address and memory.region_at(address).path == self.path:
                # It is bound lazily, so its first call would overwrite the slot.
                address = find(name) or find(name, self.handle)
            if address and "x" in memory.region_at(address).permissions:
                yield name, slot, address

    def _slots(self) -> Iterator[tuple[str, int]]:
        tags = {}
        for position in count(self.dynamic_section, _DYNAMIC_ENTRY.size):
            tag, value = _read(_DYNAMIC_ENTRY, position)
            if not tag:
                break
            is_offset = tag in (_STRTAB, _SYMTAB, _RELA, _JMPREL) and value < self.base
            tags[tag] = value + self.base if is_offset else value
        unnamed = tags.get(_RELACOUNT, 0) * _RELOCATION.size
        for table, size, skipped in ((_RELA, _RELASZ, unnamed), (_JMPREL, _PLTRELSZ, 0)):
            if table not in tags:
                continue
            relocations = ctypes.string_at(tags[table] + skipped, tags[size] - skipped)
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(relocations):
                if kind in _ADDRESS_RELOCATIONS and not addend:
                    name, section = _read(_SYMBOL, tags[_SYMTAB] + symbol * _SYMBOL.size)
                    if not section:
                        yield ctypes.string_at(tags[_STRTAB] + name).decode("latin-1"), self.base + offset


def loads() -> int:
    """Return how many libraries the process has loaded so far."""
    return int(_c("dl_iterate_phdr")(_counter_of_loads(), None))


def find(name: str, handle: int | None = None) -> int:
    """Return the address of a function that every library sees, or that this one does. 0 if there is none."""
    return _c("dlsym")(handle, name.encode()) or 0


def library_in(region: Region) -> Library | None:
    """Return the shared library that a region belongs to, if any, and keep it loaded for good."""
    details, link_map = (_ADDRESS * 4)(), _ADDRESS()
    if not _c("dladdr1")(region.start, details, ctypes.byref(link_map), _RTLD_DL_LINKMAP):
        return None
    base, name, dynamic_section = _read(_LINK_MAP, link_map.value or 0)
    if not ctypes.string_at(name):  # It is the interpreter itself.
        return None
    handle = _c("dlopen")(name, os.RTLD_LAZY | os.RTLD_NOLOAD)
    return Library(region.path, handle, base, dynamic_section) if handle == link_map.value else None


def allocate(size: int) -> int:
    """Return the address of new memory. It is never freed, since C code still runs after Python has ended."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = _c("mmap")(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if address == _ADDRESS(-1).value:
        raise _last_error()
    return address


def load_code(code: bytes) -> int:
    """Return the address of an executable copy of some machine code."""
    address = allocate(len(code))
    ctypes.memmove(address, code, len(code))
    _protect(address, len(code), mmap.PROT_READ | mmap.PROT_EXEC)
    return address


@functools.cache
def _counter_of_loads() -> int:
    return load_code(_RETURN_LOADS)


@functools.cache
def _c(name: str) -> Any:
    function = _process()[name]
    function.restype, *function.argtypes = _PROTOTYPES[name]
    return function


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _read(layout: struct.Struct, address: int) -> tuple[int, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))


def _protect(address: int, size: int, protection: int) -> None:
    if _c("mprotect")(address, size, protection):
        raise _last_error()


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
