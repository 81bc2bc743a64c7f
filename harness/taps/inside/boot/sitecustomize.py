"""Joins a Python child to its run. Python imports this at start-up, as its folder is on PYTHONPATH.

Every interpreter that the agent starts reads this file, so it uses only syntax that is valid in Python 2.
"""

import gc
import os
import sys

# The hooks are loaded under a name of their own, because the harness may not be installed in this
# environment, may be another version, or may be about to start runs of its own.
_PACKAGE = "_harness_inside"
_HERE = os.path.dirname(os.path.abspath(__file__))
_CAN_JOIN = tuple(sys.version_info) >= (3, 9)

sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]

if _CAN_JOIN and os.environ.get("HARNESS_RUN") and _PACKAGE not in sys.modules:
    # Loading the hooks makes many lasting objects and little garbage, so collections would be wasted.
    _was_collecting = gc.isenabled()
    gc.disable()
    try:
        sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
        sys.modules[_PACKAGE].__path__ = [os.path.dirname(_HERE)]
        __import__(_PACKAGE + ".child", fromlist=["start"]).start()
    except Exception as error:
        # Python would carry on without the guard, and a replay could then reach a real server.
        sys.stderr.write(
            "harness: " + sys.executable + " cannot join its run: " + repr(error) + ". "
            "If the harness did not start this process, unset HARNESS_RUN.\n"
        )
        sys.stderr.flush()
        os._exit(2)
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()  # That has moved them to the oldest generation without visiting them.
    if _was_collecting:
        gc.enable()

# Run the sitecustomize that this file shadows, and let Python report its errors as usual.
_this_module = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
    sys.modules[__name__] = _this_module  # The import that is running this file expects to find it.
