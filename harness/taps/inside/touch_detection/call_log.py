"""Logs calls of C functions, on any thread, with a stub of x86-64 code in front of each function.

A stub cannot be a ctypes callback, which needs the interpreter's lock: a C library may hold that while it
waits for a thread of its own. So a stub takes no lock. It adds an entry to a ring buffer and jumps to the
real function, with the arguments and the stack as they were. While the log is off, it only jumps.
"""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from . import linker

_ENTRIES = 4096
_HEADER = struct.Struct("I4xQ")
"""Whether the log is on, and how many entries have been begun."""
_ENTRY = struct.Struct("QIIi492s")
"""The entry's number from 1, which is written last, and then the thread, the stub, the value and the path."""
_THREAD_OFFSET = 8
_THREADS_START, _MAX_THREADS = _HEADER.size + _ENTRIES * _ENTRY.size, 1 << 22
"""After the entries come two bytes for each thread id: whether it is muted, and whether it is followed."""
_SETTINGS = struct.Struct("QQIIiI64s")
"""What follows a stub's code: real, log, stub, value_at, value_offset, path_at and ignored."""
_LOWEST_IGNORED = -2
_LISTING = """
    f30f1efa                           endbr64
    4c8b15cd000000                     mov r10, [rip+log]
    41833a000f84ae000000               cmp dword ptr [r10], 0; je jump
    504151415051                       push rax; push r9; push r8; push rcx
    5256576a00                         push rdx; push rsi; push rdi; push 0
    8b05be000000488b14c4               mov eax, [rip+value_at]; mov rdx, [rsp+rax*8]
    8b05b8000000                       mov eax, [rip+value_offset]
    85c07809                           test eax, eax; js filter
    4885d27404                         test rdx, rdx; jz filter
    0fbf1402                           movsx edx, word ptr [rdx+rax]
    8d42023d000200007309      filter:  lea eax, [rdx+2]; cmp eax, 512; jae thread
    0fa305a20000007269                 bt [rip+ignored], eax; jc restore
    b8ba0000000f05            thread:  mov eax, 186; syscall  # gettid
    664183bc4210002000017456           cmp word ptr [r10+rax*2+0x200010], 1; je restore
    41b801000000f04d0fc14208           mov r8d, 1; lock xadd [r10+8], r8
    4489c781e7ff0f0000                 mov edi, r8d; and edi, 4095
    c1e7094d8d4c3a10                   shl edi, 9; lea r9, [r10+rdi+16]
    4189410841895110                   mov [r9+8], eax; mov [r9+16], edx
    8b05520000004189410c               mov eax, [rip+stub]; mov [r9+12], eax
    8b0554000000488b34c4               mov eax, [rip+path_at]; mov rsi, [rsp+rax*8]
    498d7914c60700                     lea rdi, [r9+20]; mov byte ptr [rdi], 0
    4885f6740bb9ec010000               test rsi, rsi; jz commit; mov ecx, 492
    acaa84c0e0fa              copy:    lodsb; stosb; test al, al; loopne copy
    49ffc04d8901              commit:  inc r8; mov [r9], r8
    585f5e5a                  restore: pop rax; pop rdi; pop rsi; pop rdx
    594158415958                       pop rcx; pop r8; pop r9; pop rax
    ff2507000000              jump:    jmp [rip+real]
    cccccccccccccc                     .balign 8, 0xcc
"""
_CODE = bytes.fromhex("".join(line.split()[0] for line in _LISTING.strip().splitlines()))
STUB_SIZE = len(_CODE) + _SETTINGS.size


class Arguments(NamedTuple):
    """What a stub logs. The position of the first argument is 1, and 0 stands for none."""

    path_at: int = 0
    value_at: int = 0
    value_offset: int = -1
    """If it is not negative, the argument is a pointer, and the value is the 16 bits at this offset."""
    ignored: Collection[int] = ()
    """The values, from -2 to 509, for which nothing is logged."""


class Entry(NamedTuple):
    """One logged call."""

    position: int
    thread: int
    stub: int
    value: int
    path: str
    """Empty if there is none, or if it was too long."""


class CallLog:
    """The ring buffer. Each reader keeps its own position."""

    def __init__(self) -> None:
        size = _THREADS_START + 2 * _MAX_THREADS  # Only the pages that are used take up memory.
        self._address = linker.allocate(size)
        self._memory = memoryview((ctypes.c_char * size).from_address(self._address)).cast("B")

    def stub(self, number: int, real: int, arguments: Arguments) -> bytes:
        """Return the code that logs a call under this number, and then jumps to the address `real`."""
        path_at, value_at, value_offset, ignored = arguments
        bits = sum(1 << value - _LOWEST_IGNORED for value in ignored).to_bytes(64, "little")
        return _CODE + _SETTINGS.pack(real, self._address, number, value_at, value_offset, path_at, bits)

    def switch(self, is_on: bool) -> None:
        """Start or stop logging."""
        self._memory[0] = is_on

    def mute(self, thread: int, is_muted: bool) -> None:
        """Set whether to leave out a thread's calls, so that they cannot crowd out the others."""
        self._memory[_THREADS_START + 2 * thread] = is_muted

    def follow(self, thread: int, is_followed: bool) -> None:
        """Set whether to log a thread's calls even if it is muted."""
        self._memory[_THREADS_START + 2 * thread + 1] = is_followed

    def end(self) -> int:
        """Return the position of the next entry."""
        return int(_HEADER.unpack_from(self._memory)[1])

    def has_lost(self, position: int) -> bool:
        """Return whether the entry at a position has been overwritten."""
        return self.end() - position > _ENTRIES

    def entries(self, start: int, end: int) -> Iterator[Entry]:
        """Yield the entries that nobody has removed. An unfinished one is of a call that has not begun."""
        for position in range(max(start, end - _ENTRIES), end):
            number, thread, stub, value, text = _ENTRY.unpack_from(self._memory, _offset(position))
            if number == position + 1 and thread:
                path, is_whole, _ = text.partition(b"\0")
                yield Entry(position, thread, stub, value, os.fsdecode(path) if is_whole else "")

    def remove(self, entry: Entry) -> None:
        """Hide an entry from all readers."""
        if not self.has_lost(entry.position):
            struct.pack_into("I", self._memory, _offset(entry.position) + _THREAD_OFFSET, 0)


def _offset(position: int) -> int:
    return _HEADER.size + position % _ENTRIES * _ENTRY.size
