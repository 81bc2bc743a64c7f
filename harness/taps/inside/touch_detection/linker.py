"""Finds the slots through which the loaded shared libraries call other libraries, and redirects them.

The dynamic linker writes the address of each imported function into a slot, in the global offset table or in
the library's data. See elf(5). This module is for glibc on x86-64.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import struct
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any, NamedTuple

_LINK_MAP = struct.Struct("QQQ")
"""The start of `struct link_map`: the load address, the name and the dynamic section."""
_DYNAMIC_ENTRY, _RELOCATION, _SYMBOL = struct.Struct("qQ"), struct.Struct("QIIq"), struct.Struct("I2xH16x")
_NEEDED_FILE, _NEEDED_VERSION = struct.Struct("2xH4xII"), struct.Struct("6xHII")
_VERSION_NUMBER = struct.Struct("H")
_PLTRELSZ, _STRTAB, _SYMTAB, _RELA, _RELASZ, _JMPREL = 2, 5, 6, 7, 8, 23
_VERSYM, _RELACOUNT, _VERNEED, _VERNEEDNUM = 0x6FFFFFF0, 0x6FFFFFF9, 0x6FFFFFFE, 0x6FFFFFFF
_ADDRESS_TAGS = (_STRTAB, _SYMTAB, _RELA, _JMPREL, _VERSYM, _VERNEED)
_JUMP_SLOT = 7
_ADDRESS_RELOCATIONS = (1, 6, _JUMP_SLOT)
"""R_X86_64_64, R_X86_64_GLOB_DAT and R_X86_64_JUMP_SLOT."""
_RTLD_DL_LINKMAP = 2
_LOADS_OFFSET, _UNLOADS_OFFSET = 32, 40
"""Where `struct dl_phdr_info` has `dlpi_adds` and `dlpi_subs`."""
_RETURN_FIELD = "f30f1efa 8b47{:02x} c3"
"""`endbr64; mov eax, [rdi+offset]; ret`: a callback for `dl_iterate_phdr` that stops it with a field.

A callback in Python would wait for the interpreter's lock while it holds the linker's.
"""
_CODE_OF_FILE = re.compile(rb"\n(\w+)-\w+ ..x[^/\n]* (/.*)")
_ADDRESS, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_PROTOTYPES = {
    "mmap": (_ADDRESS, _ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long),
    "mprotect": (_INT, _ADDRESS, _SIZE, _INT),
    "dlopen": (_ADDRESS, _ADDRESS, _INT),
    "dlsym": (_ADDRESS, _ADDRESS, ctypes.c_char_p),
    "dlvsym": (_ADDRESS, _ADDRESS, ctypes.c_char_p, ctypes.c_char_p),
    "dlclose": (_INT, _ADDRESS),
    "dladdr1": (_INT, _ADDRESS, _ADDRESS, _ADDRESS, _INT),
    "dl_iterate_phdr": (_INT, _ADDRESS, _ADDRESS),
}


class Region(NamedTuple):
    """A line of /proc/self/maps."""

    permissions: str
    path: str


class Memory:
    """This process's mappings, as they were when the object was made. Few of them are ever parsed."""

    def __init__(self) -> None:
        with open("/proc/self/maps", "rb") as maps:
            self._text = b"\n" + maps.read()
        self._lines = self._text.split(b"\n")[1:-1]

    def code_of_files(self) -> list[tuple[bytes, bytes]]:
        """Return the start, in hexadecimal, and the path of each executable mapping of a file."""
        return _CODE_OF_FILE.findall(self._text)

    def region_at(self, address: int) -> Region:
        """Return the region that holds a mapped address."""
        line = self._lines[bisect_right(self, address) - 1]
        _, permissions, _, _, _, *path = os.fsdecode(line).split(None, 5)
        return Region(permissions, "".join(path))

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, number: int) -> int:
        return int(self._lines[number].partition(b"-")[0], 16)

    def store(self, slot: int, address: int) -> None:
        """Write to a slot, which the linker may have made read-only."""
        page = slot - slot % mmap.PAGESIZE
        _protect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.c_uint64.from_address(slot).value = address
        if "w" not in self.region_at(slot).permissions:
            _protect(page, mmap.PAGESIZE, mmap.PROT_READ)


class Import(NamedTuple):
    """A slot, and the function to which it leads."""

    name: str
    slot: int
    address: int
    is_pointer: bool
    """Whether the library is known to use the address as a value, which it may compare with another."""


class Library(NamedTuple):
    """A shared library that cannot be unloaded until it is released."""

    path: str
    handle: int
    base: int
    dynamic_section: int

    def imports(self, names: Collection[str], memory: Memory) -> Iterator[Import]:
        """Yield each slot through which the library reaches one of these functions in another library."""
        tags = self._tags()
        for name, symbol, kind, slot in self._slots(tags):
            if name not in names or slot % 8 or "x" in memory.region_at(slot).permissions:
                continue
            address = ctypes.c_uint64.from_address(slot).value
            if address and memory.region_at(address).path == self.path:
                if kind != _JUMP_SLOT:
                    continue  # It is a variable, which the library has since set to a function of its own.
                # It is bound lazily, so its first call would overwrite the slot.
                address = self._bind(name, _version_of(symbol, tags), memory)
            if address and "x" in memory.region_at(address).permissions:
                yield Import(name, slot, address, kind != _JUMP_SLOT and _JMPREL in tags)

    def release(self) -> None:
        """Let the library be unloaded again."""
        _c("dlclose")(self.handle)

    def _bind(self, name: str, version: bytes | None, memory: Memory) -> int:
        """Return the function that the dynamic linker would choose, or 0."""
        newest = find(name) or find(name, self.handle)
        if version is None or not newest:
            return newest
        exact: int = _c("dlvsym")(None, name.encode(), version) or 0
        exact = exact or _c("dlvsym")(self.handle, name.encode(), version) or 0
        # Unlike the linker, `dlvsym` passes over a preloaded function that has no version.
        is_replaced = memory.region_at(newest).path != memory.region_at(exact).path
        return newest if version.startswith(b"GLIBC_") and is_replaced else exact

    def _tags(self) -> dict[int, int]:
        tags = {}
        for position in count(self.dynamic_section, _DYNAMIC_ENTRY.size):
            tag, value = _read(_DYNAMIC_ENTRY, position)
            if not tag:
                break
            tags[tag] = value + self.base if tag in _ADDRESS_TAGS and value < self.base else value
        return tags

    def _slots(self, tags: dict[int, int]) -> Iterator[tuple[str, int, int, int]]:
        """Yield the name, the symbol's number, the kind of relocation and the slot of each import."""
        unnamed = tags.get(_RELACOUNT, 0) * _RELOCATION.size
        names: dict[int, str] = {}
        for table, size, skipped in ((_RELA, _RELASZ, unnamed), (_JMPREL, _PLTRELSZ, 0)):
            if table not in tags:
                continue
            relocations = ctypes.string_at(tags[table] + skipped, tags[size] - skipped)
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(relocations):
                if kind in _ADDRESS_RELOCATIONS and not addend:
                    if symbol not in names:
                        name, section = _read(_SYMBOL, tags[_SYMTAB] + symbol * _SYMBOL.size)
                        text = b"" if section else ctypes.string_at(tags[_STRTAB] + name)
                        names[symbol] = text.decode("latin-1")
                    if names[symbol]:
                        yield names[symbol], symbol, kind, self.base + offset


def loads() -> int:
    """Return how many libraries the process has loaded so far."""
    return int(_c("dl_iterate_phdr")(_reader_of_field(_LOADS_OFFSET), None))


def unloads() -> int:
    """Return how many libraries the process has unloaded so far."""
    return int(_c("dl_iterate_phdr")(_reader_of_field(_UNLOADS_OFFSET), None))


def find(name: str, handle: int | None = None) -> int:
    """Return the address of a function that every library sees, or that this one does. 0 if there is none."""
    return _c("dlsym")(handle, name.encode()) or 0


def library_at(address: int, path: str) -> Library | None:
    """Return the shared library that is mapped there from that path, if any. The caller must release it."""
    details, link_map = (_ADDRESS * 4)(), _ADDRESS()
    if not _c("dladdr1")(address, details, ctypes.byref(link_map), _RTLD_DL_LINKMAP):
        return None
    base, name, dynamic_section = _read(_LINK_MAP, link_map.value or 0)
    if not ctypes.string_at(name):  # It is the interpreter itself.
        return None
    handle = _c("dlopen")(name, os.RTLD_LAZY | os.RTLD_NOLOAD)
    if handle == link_map.value:
        return Library(path, handle, base, dynamic_section)
    if handle:
        _c("dlclose")(handle)
    return None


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


def _version_of(symbol: int, tags: dict[int, int]) -> bytes | None:
    """Return the version in which a library needs a symbol, if it names one."""
    if _VERSYM not in tags or _VERNEED not in tags:
        return None
    wanted = _read(_VERSION_NUMBER, tags[_VERSYM] + symbol * _VERSION_NUMBER.size)[0] & 0x7FFF
    file = tags[_VERNEED]
    for _ in range(tags[_VERNEEDNUM]):
        versions, to_first, to_next_file = _read(_NEEDED_FILE, file)
        version = file + to_first
        for _ in range(versions):
            number, name, to_next = _read(_NEEDED_VERSION, version)
            if number & 0x7FFF == wanted:
                return ctypes.string_at(tags[_STRTAB] + name)
            version += to_next
        file += to_next_file
    return None


@functools.cache
def _reader_of_field(offset: int) -> int:
    return load_code(bytes.fromhex(_RETURN_FIELD.format(offset)))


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
