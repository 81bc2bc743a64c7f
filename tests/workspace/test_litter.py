"""What editors, linters and file browsers leave in a folder causes no miss. Real files and modes do."""

import pytest

from tests.state.parts import tree
from tests.workspace.parts import runs, sh, using

START = "mkdir src empty; echo a > src/a.py; echo b > b.py\n"
LITTER = """
echo {0} | tee .DS_Store src/.DS_Store empty/Thumbs.db src/._a.py src/.a.py.swp b.py~ '#b.py#' > desktop.ini
ln -s {0} '.#b.py'; mkdir -p .ruff_cache/{0} src/.mypy_cache {0}; seq 9 > .ruff_cache/{0}/x
echo {0} | tee src/.mypy_cache/a.json > {0}/.DS_Store
"""
LITTERED = pytest.mark.parametrize(
    ("then", "now"),
    [("", LITTER.format("now")), (LITTER.format("then"), ""), (LITTER.format("then"), LITTER.format("now"))],
    ids=["now", "then", "both"],
)


@LITTERED
def test_litter_is_no_miss_and_is_left_alone(then, now, tape, new_folder):
    agent = runs("ls -a; echo fixed > b.py")
    tape.record(agent, **using(new_folder(START + then)))
    folder = new_folder(START + now)
    tape.replay(agent, **using(folder)).expect.no_residue()
    assert tree(folder) == tree(new_folder(START + now + "echo fixed > b.py"))


@LITTERED
@pytest.mark.parametrize(
    "commands",
    [
        ["echo 1 > .DS_Store; cp b.py b.py~", "echo 2 >> .DS_Store; echo > b.py"],
        ["mkdir -p src/.mypy_cache; seq 20 > src/.mypy_cache/a.json", "echo 2 >> src/.mypy_cache/a.json"],
        ["echo > .DS_Store", "rm -rf src empty .DS_Store"],
        ["echo then > real"],
    ],
)
def test_a_tools_changes_to_litter_are_replayed(commands, then, now, tape, new_folder):
    tape.record(runs(*commands), **using(new_folder(START + then)))
    folder = new_folder(START + now)
    tape.replay(runs(*commands), **using(folder)).expect.no_residue()
    assert tree(folder) == tree(new_folder(START + now + "\n".join(commands)))


@LITTERED
def test_a_folder_with_litter_can_be_renamed(then, now, tape, new_folder):
    tape.record(runs("mv src lib"), **using(new_folder(START + then)))
    folder = new_folder(START + now)
    tape.replay(runs("mv src lib"), **using(folder)).expect.no_residue()
    assert (folder / "lib/a.py").read_text() == "a\n" and not (folder / "src").exists()


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ("echo >> b.py", "b.py differs"),
        ("echo > empty/DS_Store", "empty/DS_Store is new"),
        ("echo > ruff.toml", "ruff.toml is new"),
        ("chmod a-w b.py", "b.py is no longer writable"),
        ("chmod a-w src", "src is no longer writable"),
    ],
)
def test_a_real_difference_is_still_a_miss(difference, named, tape, new_folder):
    tape.record(runs("echo >> src/a.py"), **using(new_folder(START + LITTER.format("then"))))
    folder = new_folder(START + LITTER.format("now") + difference)
    assert f"recording:\n  {named}\nGive" in tape.miss(runs("echo >> src/a.py"), **using(folder))


def test_a_backup_that_the_tool_restores_is_a_real_file(tape, new_folder):
    tape.record(runs("mv b.py~ b.py"), **using(new_folder(START + LITTER.format("then"))))
    folder = new_folder(START + LITTER.format("now"))
    assert "b.py~ differs" in tape.miss(runs("mv b.py~ b.py"), **using(folder))


@pytest.mark.parametrize(
    ("then", "now", "command"),
    [
        ("chmod a-w b.py", "chmod a-w b.py", "echo > new"),
        ("chmod a-w b.py", "", "echo > new"),  # A git checkout makes every file writable.
        ("", "chmod go-rwx b.py src", "echo > new"),
        ("", "chmod a-w b.py src", "cat b.py"),
    ],
)
def test_modes_that_could_not_stop_a_tool_do_not_count(then, now, command, tape, new_folder):
    recorded = tape.record(runs(command), **using(new_folder(START + then)))
    assert tape.replay(runs(command), **using(new_folder(START + now))).output == recorded.output


def test_a_file_that_its_owner_can_no_longer_read_is_a_miss(tape, new_folder):
    tape.record(runs("cat b.py"), **using(new_folder(START)))
    folder = new_folder(START)
    sh("chmod u-r b.py", folder)
    assert "b.py is no longer readable" in tape.miss(runs("cat b.py"), **using(folder))


@pytest.mark.parametrize(
    ("first", "then", "now", "named"),
    [
        ("true", "echo 1 > data.swp", "echo 2 > data.swp", "data.swp differs"),
        ("echo > b.py", "echo 1 > data.swp", "", "data.swp is missing"),
        ("echo > b.py", "", "echo 1 > notes~", "notes~ is new"),
        ("true", "mkdir old~; echo 1 > old~/f", "mkdir old~; echo 2 > old~/f", "old~/f differs"),
    ],
)
def test_so_is_one_that_a_call_names(first, then, now, named, tape, new_folder):
    agent = runs(first, "cat data.swp notes~ old~/f || true")
    tape.record(agent, **using(new_folder(START + then)))
    tape.replay(agent, **using(new_folder(START + LITTER.format("now") + then)))
    assert named in tape.miss(agent, **using(new_folder(START + now)))
