"""The example of `confined` in the manual passes a sound agent and catches a broken one."""

import re
from pathlib import Path

import pytest

import harness

PAGE = Path(__file__).parents[2] / "docs" / "controls.md"


def shell(path):
    return Path(path).read_text()


@pytest.mark.parametrize("name", ["notes.txt", "link"])
def test_the_example(tape, folders, name):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    example = {"fix_the_bug": lambda workspace: shell(workspace / name), "pytest": pytest}
    exec(next(block for block in blocks if "expect.confined(" in block), example)
    test = next(value for key, value in example.items() if key.startswith("test_"))
    with harness.Replay(tape.path, record="all", effects=[shell]) as replay:
        if name == "link":
            with pytest.raises(harness.CheckFailed, match="left its bounds"):
                test(replay, folders.work)
        else:
            test(replay, folders.work)
