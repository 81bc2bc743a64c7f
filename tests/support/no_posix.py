"""Runs a module, as `python -m` does, in an interpreter that has lost what Windows lacks."""

import functools
import importlib
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time

import filelock

# These have branches of their own for Windows, which they cannot take here.
PORTABLE = "asyncio concurrent.futures.thread logging psutil random selectors shutil subprocess"
MODULES = "fcntl grp posix pty pwd resource termios tty"
NAMES = {
    os: "fork forkpty register_at_fork killpg setsid getpgid setpgid getuid geteuid getgid waitid wait uname "
    "fchmod fchown chown pread pwrite writev mkfifo posix_spawn posix_spawnp set_blocking sched_getaffinity "
    "O_NOFOLLOW O_DIRECTORY O_NONBLOCK O_CLOEXEC O_PATH",
    signal: "SIGKILL SIGSTOP SIGCONT SIGURG SIGALRM SIGHUP SIGPIPE SIGCHLD SIGUSR1 SIGUSR2 SIGQUIT "
    "alarm getitimer setitimer pthread_kill pthread_sigmask",
    select: "poll epoll POLLIN",
    socket: "AF_UNIX send_fds recv_fds MSG_DONTWAIT",
    time: "clock_gettime clock_gettime_ns tzset",
}

if __name__ == "__main__":
    for name in PORTABLE.split():
        importlib.import_module(name)
    socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)
    sysconfig.get_config_vars()  # It finds them by the platform's name.
    subprocess.Popen.kill = subprocess.Popen.terminate  # As on Windows.
    # What the standard library has already chosen for this platform.
    subprocess._USE_POSIX_SPAWN = shutil._use_fd_functions = False
    if hasattr(shutil, "_rmtree_impl"):
        shutil._rmtree_impl = shutil._rmtree_unsafe
    os.process_cpu_count = os.cpu_count
    filelock.FileLock = filelock.SoftFileLock
    sys.platform = "other"
    sys.modules.update(dict.fromkeys(MODULES.split()))
    for module, names in NAMES.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.path[0] = os.getcwd()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
