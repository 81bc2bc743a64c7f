"""A library behaves as before once its imports are redirected, and setting itself up makes no effect."""

import _ctypes
import ctypes
import importlib.util
import os
import platform
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.taps.inside.touch_detection import native_calls
from harness.taps.inside.touch_detection.native_activity import NativeActivity, is_touch
from harness.taps.inside.touch_detection.native_calls import NativeCall

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cc"),
    reason="This needs a compiler on x86-64 Linux.",
)


def compile_library(path, edition=1):
    flags = ["-shared", "-fPIC", "-w", f"-DEDITION={edition}", "-Wl,-z,lazy,-rpath,$ORIGIN/plugins"]
    subprocess.run(["cc", *flags, Path(__file__).with_name("linked.c"), "-o", path], check=True)


def load_lazily(path):
    """`ctypes.CDLL` itself binds every function at once."""
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    return ctypes.CDLL(path, handle=dlopen(bytes(path), os.RTLD_LAZY))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked")
    compile_library(path := folder / "liblinked.so")
    (folder / "plugins").mkdir()
    shutil.copy(path, folder / "plugins" / "libplugin.so")
    library = load_lazily(path)
    library.set_up()
    native_calls.refresh()
    return library


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("remove_as_set_up", 42),
        ("knows_its_default", 1),
        ("knows_its_writer", 1),
        ("run_script", 0),
        ("find_plugin", 1),
    ],
)
def test_a_library_behaves_as_before(library, folders, function, expected):
    (script := folders.work / "script").write_text("exit 0\n")
    script.chmod(0o755)
    assert getattr(library, function)() == expected


def test_a_library_can_be_unloaded_and_its_next_edition_is_seen(tape, folders):
    path, seen = folders.work / "librebuilt.so", []

    def tool():
        reader = native_calls.Reader()
        remove_folder()
        seen.append((edition(), [call.function for call in reader.of_this_thread()]))

    for number in (1, 2):
        compile_library(path, number)
        library = load_lazily(path)
        remove_folder, edition = library.remove_folder, library.edition
        tape.record(tool, effects=[tool])
        _ctypes.dlclose(library._handle)
    assert seen == [(1, ["rmdir"]), (2, ["rmdir"])]


SETS_ITSELF_UP = """
#include <Python.h>
#include <dlfcn.h>
static int set_up(PyObject *module) { return dlopen("libno-such-accelerator.so", RTLD_LAZY) != NULL; }
static PyModuleDef_Slot slots[] = {{Py_mod_exec, set_up}, {0}};
static PyModuleDef in_phases = {PyModuleDef_HEAD_INIT, "phased", NULL, 0, NULL, slots};
PyMODINIT_FUNC PyInit_phased(void) { return PyModuleDef_Init(&in_phases); }
"""


def test_an_import_that_looks_for_a_plugin_is_confined(tape, folders, build):
    (source := folders.work / "phased.c").write_text(SETS_ITSELF_UP)
    spec = importlib.util.spec_from_file_location("phased", build(source)().__file__)

    def tool():
        spec.loader.exec_module(importlib.util.module_from_spec(spec))

    tape.record(tool, effects=[tool]).expect.confined(tool)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (NativeCall("x", "open", "open", os.O_RDONLY, "/srv/settings", is_import=True), False),
        (NativeCall("x", "open", "open", os.O_RDONLY, "/srv/settings"), True),
        (NativeCall("x", "open", "open", os.O_WRONLY, "/srv/settings", is_import=True), True),
        (NativeCall("x", "unlink", "change", is_import=True), True),
        (NativeCall("x", "dlopen", "load", path="libcuda.so.1"), False),
        (NativeCall("x", "dlopen", "load", path="/srv/plugin.so"), True),
    ],
)
def test_only_what_a_library_reads_to_set_itself_up_leaves_a_tool_pure(call, expected):
    assert is_touch(call) is expected


def test_a_file_that_gets_the_number_of_a_closed_socket_is_not_an_older_descriptor():
    with socket.socket(socket.AF_UNIX) as older:
        activity = NativeActivity([older.fileno()])
        read = NativeCall("x", "read", "descriptor", older.fileno())
        activity.gap(NativeCall("x", "open", "open", os.O_RDONLY, "/proc/cpuinfo"), may_have_removed=False)
        assert "descriptor" in activity.gap(read, may_have_removed=False)
    assert activity.gap(read, may_have_removed=False) is None
