"""Lists the C functions with which a library reaches a file, a host or a process, and who may call them."""

from __future__ import annotations

import functools
import os
import re
from typing import Literal, NamedTuple, get_args

from .call_log import Arguments

Kind = Literal[
    "open", "fopen", "list", "change", "descriptor", "network", "process", "thread", "load", "other"
]


class Function(NamedTuple):
    """What a function does, and which of its arguments say more."""

    kind: Kind
    arguments: Arguments = Arguments()
    is_callback: bool = False
    """Whether libraries take it as a callback and recognise it by its address, as libcurl does `fread`."""


_EXEMPT = re.compile(
    # These work only for another library, or for a function of Python's that has a hook.
    r"/(ld-[^/]*|lib(c|dl|pthread|rt|util|nss_\w+|nsl|resolv|python3[\w.]*|ssl|crypto|sqlite3|uuid)"
    r"(-2\.\d+)?\.so[^/]*)$|/lib-dynload/"
)
_GUARDED = re.compile(
    # The guard sees where these connect, or where the library that uses them does.
    r"/(uvloop|grpc|psycopg\w*|asyncpg|MySQLdb|mariadb|pymssql|oracledb|confluent_kafka|(py)?zmq|curl_cffi"
    r"|pycurl|primp)[./]|/lib(pq|tirpc|ssl|crypto|gnutls|krb5\w*|ldap\w*|lber|systemd)[.-][^/]*$"
)
_WITH_POOLS = re.compile(
    # The threads of these only share out the work of a call, and are idle once that has returned.
    r"/(numpy|scipy|sklearn|pyarrow|_?polars\w*|_?duckdb|torch|faiss\w*|onnxruntime|tokenizers)[./]"
    r"|/lib(\w*openblas\w*|[gi]?omp5?|tbb|arrow)[.-][^/]*$"
    # It starts a thread only for another library, whose own call is logged.
    r"|/libstdc\+\+[.-][^/]*$"
)
_STANDARD_STREAMS = (-2, -1, 0, 1, 2)
"""A negative number is the descriptor of a stream or a mapping that is only in memory."""
_FILENO_OFFSET = 112
"""Where glibc's `FILE` has its descriptor."""
_HARMLESS_SYSTEM_CALLS = frozenset(
    {
        *(4, 5, 6, 262, 332, 21, 269, 439, 79, 89, 267),  # `stat`, `access`, `getcwd` and `readlink`
        *(63, 97, 99, 102, 104, 107, 108, 110, 158),  # Facts about the machine and the process
        *(24, 35, 202, 230, 324, 449),  # Yielding, sleeping, futexes and barriers
        *(39, 96, 186, 228, 229, 309, 318),  # Ids, clocks and random numbers
        *(11, 13, 14, 28, 203, 204, 237, 238, 239),  # The process's own memory, signals and processors
        *(3, 290, 291, 293, 319, 436),  # Closing, and descriptors that lead nowhere
    }
)


def _on_descriptor(position: int) -> Function:
    return Function("descriptor", Arguments(value_at=position, ignored=_STANDARD_STREAMS))


def _on_stream(position: int) -> Function:
    return Function("descriptor", Arguments(0, position, _FILENO_OFFSET, _STANDARD_STREAMS), True)


_GROUPS = {
    "open": Function("open", Arguments(path_at=1, value_at=2)),
    "openat": Function("open", Arguments(path_at=2, value_at=3)),
    "fopen freopen setmntent": Function("fopen", Arguments(path_at=1, value_at=2, value_offset=0)),
    "opendir scandir getxattr lgetxattr listxattr llistxattr": Function("list", Arguments(path_at=1)),
    "fdopendir scandirat getdents glob ftw nftw fts_open fts64_open": Function("list"),
    "creat truncate unlink unlinkat remove rename renameat renameat2 mkdir mkdirat rmdir link linkat symlink "
    "symlinkat mkfifo mkfifoat mknod mknodat xmknod xmknodat chmod lchmod fchmodat chown lchown fchownat "
    "utime utimes lutimes futimesat utimensat setxattr lsetxattr removexattr lremovexattr mkstemp mkstemps "
    "mkostemp mkostemps mkdtemp shm_open shm_unlink": Function("change"),
    "read pread readv preadv preadv2 preadv64v2 write pwrite writev pwritev pwritev2 pwritev64v2 recv "
    "recvfrom recvmsg send dprintf vdprintf ftruncate fallocate posix_fallocate fchmod fchown futimens "
    "futimes fsetxattr fremovexattr sendfile splice copy_file_range dup dup2 dup3": _on_descriptor(1),
    "mmap": _on_descriptor(5),
    "fgetc getc _IO_getc uflow fscanf isoc99_fscanf isoc23_fscanf fprintf vfprintf overflow": _on_stream(1),
    "fputc putc _IO_putc fputs": _on_stream(2),
    "fgets getline": _on_stream(3),
    "fread fwrite getdelim": _on_stream(4),
    "connect bind sendto sendmsg sendmmsg BIO_new_connect BIO_s_connect": Function("network"),
    "system popen fork vfork forkpty posix_spawn posix_spawnp": Function("process"),
    "pthread_create thrd_create": Function("thread"),
    "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE "
    "_ZNSt6thread15_M_start_threadESt10shared_ptrINS_10_Impl_baseEEPFvvE "
    "_ZNSt6thread15_M_start_threadESt10shared_ptrINS_10_Impl_baseEE": Function("thread"),  # `std::thread`
    "dlopen": Function("load", Arguments(path_at=1)),
    "dlmopen open_by_handle_at aio_read aio_write lio_listio sqlite3_open sqlite3_open_v2 "
    "sqlite3_open16 BIO_new_file": Function("other"),
    "syscall": Function("other", Arguments(value_at=1, ignored=_HARMLESS_SYSTEM_CALLS)),
}
_CFFI_CALL = "PyEval_SaveThread"
"""cffi calls a function through a pointer that it has looked up, and calls this just before."""


def watched_in(path: str) -> dict[str, Function]:
    """Return the functions whose calls by this library are logged, by the names that it may import."""
    if _EXEMPT.search(path):
        return {}
    if _GUARDED.search(path):
        return _by_symbol(("open", "fopen", "list", "change"))
    if os.path.basename(path).startswith("_cffi_backend."):
        return {_CFFI_CALL: Function("other")}
    if _WITH_POOLS.search(path):
        return _by_symbol(tuple(kind for kind in get_args(Kind) if kind != "thread"))
    return _by_symbol(get_args(Kind))


def plain_name(symbol: str) -> str:
    """Return the name under which a programmer knows an imported function."""
    return "ffi_call" if symbol == _CFFI_CALL else re.sub(r"^__|(64)?(_2|_chk|_unlocked)?$", "", symbol)


@functools.cache
def _by_symbol(kinds: tuple[Kind, ...]) -> dict[str, Function]:
    """glibc has variants for large files, for fortified builds, and without locks."""
    functions = {}
    for names, function in _GROUPS.items():
        if function.kind not in kinds:
            continue
        for name in names.split():
            forms = ["{}", "{}64", "{}_unlocked", "__{}", "__{}_2", "__{}64_2"]
            if name not in ("fgets", "fread"):  # Their fortified forms have the stream in another place.
                forms += ["__{}_chk", "__{}64_chk"]
            functions.update({form.format(name): function for form in forms})
    if "descriptor" in kinds:
        functions.update({"__fgets_chk": _on_stream(4), "__fread_chk": _on_stream(5)})
    return functions
