"""A replay leaves the tree that the recording left, in another folder, and runs no command."""

import importlib
import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness
from harness.engine.matching.volatile import Rules
from harness.engine.secrets.redaction import Redactor
from harness.report.file_changes import file_changes
from harness.state.file_contents import FileRedactor, edited, edits_between, filled
from harness.store import journals
from tests.state.parts import tree
from tests.support.cli import wait_until
from tests.workspace.parts import STARTED, layout, runs, sh, shell, using

START = """
mkdir -p src/deep empty; seq 100 > src/a.txt; echo b > src/deep/b; echo c > c; ln -s c link
seq 50 > one; ln one two; printf 'x\\r\\ny' > crlf; printf '\\0\\377\\n\\1' > binary
"""
STEPS = {
    "contents": ["sed -i s/^50$/fifty/ src/a.txt; echo new > new; : > c", "printf z >> crlf; touch blank"],
    "binary": [r"printf '\376\0' >> binary; printf '\377\376a\0' > utf16", "gzip -n c"],
    "modes": ["chmod 751 c; chmod 700 src; echo x > ro; chmod 444 ro", "chmod 555 empty; chmod 600 ro"],
    "links": ["ln -sfn src link; ln -s /nowhere dangling; ln c hard", "echo more >> one; sed -i s/c/d/ hard"],
    "renames": ["mv src lib; mv c d", "mv one t; mv lib/a.txt one; mv t lib/a.txt", "mv one z; echo 0 >> z"],
    "deletions": ["rm -r src/deep link; rmdir empty; mkdir -p x/y/z", "rm two"],
    "swaps": [
        "rm -r src c link; echo f > src; mkdir c link; echo g > c/g; echo h > link/h",
        "rm -r c; ln -s src c",
    ],
    "odd names": [r"""for n in ' a b' $'\n' $'\377' é -rf '..x' 'a\b' '*'; do echo "$n" > "./$n"; done"""],
}


@pytest.mark.parametrize("kind", STEPS)
def test_the_replay_leaves_the_same_tree(kind, tape, new_folder):
    recorded = new_folder(START)
    tape.record(runs(*STEPS[kind]), **using(recorded))
    STARTED.clear()
    replayed = new_folder(START)
    run = tape.replay(runs(*STEPS[kind]), **using(replayed))
    assert layout(replayed) == layout(recorded) and not STARTED
    assert {(change.by, change.during) for change in run.changes} == {("run", True)}
    run.expect.no_residue()
    for path in tape.path.parent.glob(".harness/runs/*.jsonl"):
        assert all(file_changes(entry.answer.files) for entry in journals.load(path).entries)


def test_each_change_is_made_at_its_step(tape, new_folder):
    def agent(folder):
        return [(shell(f"echo {n} > f"), (folder / "f").read_text())[1] for n in (1, 2)]

    first = new_folder()
    tape.record(lambda: agent(first), **using(first))
    second = new_folder()
    assert tape.replay(lambda: agent(second), **using(second)).output == ["1\n", "2\n"]


@pytest.mark.parametrize(
    ("start", "command"),
    [
        ("seq 30000 > big", "sed -i -e s/^7$/seven/ -e /^29000$/d big"),
        ("seq 30000 | tr '\\n' , > big", "sed -i -e s/,7,/,seven,/ -e s/,29000,/,/ big"),
        (
            "head -c 200000 /dev/zero > big",
            "for n in 9 190000; do echo | dd of=big bs=1 seek=$n conv=notrunc; done",
        ),
        ("seq 30000 > big", "cp big copy; mv big moved; echo >> moved"),
    ],
)
def test_a_small_edit_to_a_large_file_stores_little(start, command, tape, new_folder):
    recorded = new_folder(start)
    tape.record(runs(command), **using(recorded))
    replayed = new_folder(start)
    tape.replay(runs(command), **using(replayed))
    assert tree(replayed) == tree(recorded) and tape.path.stat().st_size < 5000


def test_any_two_contents_are_bridged_by_their_edits():
    redactor = FileRedactor(Redactor({}), Redactor({}), Rules(), ["/work"], "/scratch")
    chance = random.Random(17)
    pieces = [b"a\n", b"b\n", b"\n", b"\r", b"\xc3", b"\xa9", b"\0", b"/work ", b"x, " * 900, b"y" * 70]
    for _ in range(300):
        old = chance.choices([*pieces, *(b"%d\n" % n for n in range(9))], k=chance.randrange(12))
        new = list(old)
        for _ in range(chance.randrange(4)):
            at = chance.randint(0, len(new))
            new[at : at + chance.randrange(3)] = chance.choices(pieces, k=chance.randrange(3))
        before, after = b"".join(old), b"".join(new)
        edits = edits_between(redactor.read(before), redactor.read(after))
        assert edited(before, edits, lambda content: filled(content, {}, str, {})) == after


def test_paths_in_files_and_links_follow_the_folder(tape, new_folder):
    start, steps = (
        'echo "root = $PWD" > config',
        ['echo "log = $PWD/log" >> config; ln -s "$PWD/config" link'],
    )
    tape.record(runs(*steps), **using(new_folder(start)))
    folder = new_folder(start)
    tape.replay(runs(*steps), **using(folder)).expect.no_residue()
    assert (folder / "config").read_text() == f"root = {folder}\nlog = {folder}/log\n"
    assert os.readlink(folder / "link") == f"{folder}/config"


def test_a_module_that_was_imported_before_is_not_stale(tape, new_folder, monkeypatch):
    start, fix = "echo 'value = 3 - 1' > sums.py", runs("sed -i s/-/+/ sums.py")
    tape.record(fix, **using(new_folder(start)))
    folder = new_folder(start)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    module, times = importlib.import_module("sums"), (folder / "sums.py").stat()
    tape.replay(fix, **using(folder))
    os.utime(folder / "sums.py", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert importlib.reload(module).value == 4
    del sys.modules["sums"]


def test_what_the_agent_writes_itself_is_not_written_twice(tape, new_folder):
    def slow_shell(command):
        began.set()
        assert logged.wait(30)
        return shell(command)

    def log(folder):
        assert began.wait(30)
        with (folder / "log").open("a") as file:
            file.write("once\n")
        logged.set()

    def agent(folder):
        thread = threading.Thread(target=log, args=[folder])
        thread.start()
        slow_shell("echo tool > f")
        began.set()
        thread.join()

    for record in ("all", "none"):
        began, logged, folder = threading.Event(), threading.Event(), new_folder()
        tape.replay(lambda: agent(folder), **using(folder, effects=[slow_shell], record=record))  # noqa: B023
        assert (folder / "log").read_text() == "once\n" and (folder / "f").read_text() == "tool\n"


def test_a_live_tool_makes_its_own_changes(tape, new_folder):
    tape.record(runs("echo x >> f"), **using(new_folder()))
    folder = new_folder()
    tape.replay(runs("echo x >> f"), **using(folder, live=[shell]))
    assert (folder / "f").read_text() == "x\n"


@pytest.mark.parametrize("outer_is_live", [False, True])
def test_a_tool_inside_another_is_replayed_once(outer_is_live, tape, new_folder):
    def patch():
        sh("echo 1 >> f", os.environ["WORKSPACE"])
        shell("echo 2 >> f")
        sh("echo 3 >> f", os.environ["WORKSPACE"])

    options = {"effects": [patch, shell], "live": [patch] if outer_is_live else []}
    tape.record(lambda: patch(), **using(new_folder(), **options))
    folder = new_folder()
    tape.replay(lambda: patch(), **using(folder, **options))
    assert (folder / "f").read_text() == "1\n2\n3\n"


@pytest.mark.slow
def test_overlapping_calls_on_one_file_keep_their_order(tape, new_folder, tmp_path):
    def agent():
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(gated, "slow")
            started.wait(0.3)
            gated("quick")
            done.set()
            slow.result()

    def gated(name):
        if name == "slow":
            started.set()
            assert done.wait(30)
        sh(f"mkdir -p out; echo {name} >> out/log; echo > {name}", os.environ["WORKSPACE"])

    for record in ("all", "none"):
        started, done, folder = threading.Event(), threading.Event(), new_folder()
        tape.replay(agent, **using(folder, effects=[gated], record=record))
        assert (folder / "out/log").read_text() == "quick\nslow\n" and len(tree(folder)) == 4


def test_calls_that_race_may_begin_in_another_order(tape, new_folder):
    def agent(*commands):
        for command in commands:
            thread = threading.Thread(target=shell, args=[command])
            thread.start()
            thread.join()

    steps = ["mkdir out; echo 1 > out/f", "echo 2 >> out/f"]
    tape.record(lambda: agent(*steps), **using(new_folder(), effects=[], reads=[shell]))
    folder = new_folder()
    tape.replay(lambda: agent(*steps[::-1]), **using(folder, effects=[], reads=[shell]))
    assert (folder / "out/f").read_text() == "1\n2\n"


@pytest.mark.slow
def test_a_background_write_goes_with_the_next_call(tape, new_folder, tmp_path):
    def agent(*later):
        shell(f"{sys.executable} -c \"input(); open('late', 'w').write('x' * 20)\" &>/dev/null < ../go &")
        if STARTED:
            (tmp_path / "go").write_text("\n")
            wait_until(lambda: "x" in sh("cat late || true", os.environ["WORKSPACE"]))
        return [shell(command) for command in later]

    os.mkfifo(tmp_path / "go")
    with pytest.raises(harness.CheckFailed, match="late changed after the last tool call"):
        tape.record(agent, **using(new_folder()))
    tape.record(lambda: agent("true"), **using(new_folder()))
    STARTED.clear()
    folder = new_folder()
    tape.replay(lambda: agent("true"), **using(folder))
    assert (folder / "late").read_text() == "x" * 20


@pytest.mark.slow
def test_a_shell_that_the_agent_keeps_open_works_for_the_tool(tape, new_folder):
    def send(command):
        print(f"{command}; echo done", file=shells[-1].stdin, flush=True)
        return shells[-1].stdout.readline()

    def agent():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen("bash", cwd=os.environ["WORKSPACE"], **pipes) as bash:
            shells.append(bash)
            send(f"{sys.executable} -c \"open('f', 'a').write('x')\"")

    shells = []
    for record in ("all", "none"):
        folder = new_folder()
        tape.replay(agent, **using(folder, effects=[send], record=record))
        assert (folder / "f").read_text() == "x"


def test_the_scratch_folder_and_a_single_file_can_be_watched(tape, new_folder):
    def agent():
        shell('echo 1 >> f; cd "$HARNESS_SCRATCH"; mkdir out; pwd > out/where')
        return (
            Path(os.environ["HARNESS_SCRATCH"], "out/where").read_text()
            == os.environ["HARNESS_SCRATCH"] + "\n"
        )

    for record in ("all", "none"):
        folder = new_folder("echo 0 > f")
        watch = ["$HARNESS_SCRATCH/out", "cmd:true", folder / "f"]
        assert tape.replay(agent, **using(folder, watch=watch, record=record)).output
        assert (folder / "f").read_text() == "0\n1\n"


def test_a_file_that_cannot_be_stored_fails_the_recording(tape, new_folder):
    with pytest.raises(harness.CheckFailed, match=r"pipe, which a cassette cannot store.*exclude"):
        tape.record(runs("mkfifo pipe"), **using(new_folder()))


def test_a_cassette_without_changes_replays_as_before(tape, new_folder):
    new_folder()
    tape.record(runs("echo > f"), effects=[shell], allow_no_model=True)
    folder = new_folder("echo > other")
    tape.replay(runs("echo > f"), **using(folder))
    assert list(tree(folder)) == ["other"]


class TestStart:
    @pytest.mark.parametrize(
        ("difference", "named"),
        [
            ("echo >> src/a.txt", "src/a.txt differs"),
            ("rm c", "c is missing"),
            ("echo > extra", "extra is new"),
            ("chmod +x c", "c differs"),
            ("ln -sfn one link", "link differs"),
        ],
    )
    def test_another_start_is_a_miss(self, difference, named, tape, new_folder):
        tape.record(runs("echo > new"), **using(new_folder(START)))
        folder = new_folder(START + difference)
        message = tape.miss(runs("echo > new"), **using(folder))
        assert f"\n  {named}\n" in message and "from scratch" in message
        assert not (folder / "new").exists()

    def test_also_if_the_tool_only_reads(self, tape, new_folder):
        tape.record(runs("cat src/a.txt"), **using(new_folder(START)))
        assert "a.txt differs" in tape.miss(
            runs("cat src/a.txt"), **using(new_folder(START + ": > src/a.txt"))
        )

    def test_times_umask_caches_and_git_do_not_count(self, tape, new_folder):
        commit = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm {}\n"
        agent = runs("echo more >> c; rm -r src/deep")
        tape.record(agent, **using(new_folder(START + commit.format("one"))))
        litter = "mkdir -p .pytest_cache {old,src/deep}/__pycache__; touch -t 200101010101 c"
        folder = new_folder("umask 077" + START + commit.format("two") + litter)
        tape.replay(agent, **using(folder)).expect.no_residue()
        assert sh("git status --short", folder) == " M c\n D src/deep/b\n"

    def test_a_folder_that_no_tool_uses_need_not_be_reset(self, tape, new_folder):
        def agent():
            (folder / "report.txt").write_text(shell("echo sent"))

        folder = new_folder()
        tape.round_trip(agent, **using(folder)).expect.no_residue()

    def test_a_file_that_the_agent_now_writes_differently_is_a_miss(self, tape, new_folder):
        def agent(text):
            with open(os.environ["WORKSPACE"] + "/f", "w") as file:
                file.write(text)
            shell("echo more >> f")

        tape.record(lambda: agent("a\n"), **using(new_folder()))
        assert "f is not as it was then" in tape.miss(lambda: agent("b\n"), **using(new_folder()))


class TestSecrets:
    KEY, OTHER = "sk-" + "made0up1" * 6, "sk-" + "another2" * 4

    @pytest.mark.parametrize(
        ("text", "command"),
        [
            ("API_KEY={}\ndebug=no\n", "sed -i s/=no/=yes/ f"),
            ('{{"api_key": "{}", "debug": false}}', "sed -i s/false/true/ f"),
            ("b=1\nAPI_KEY={}\na=2\n", "sort f > g; mv g f"),
            ("API_KEY={}\ndebug=no\n", "cp f backup; head -1 f >> f"),
            ("x=1\nAPI_KEY={}\n", "grep API f > .env; sed -i /API/d f"),
            ("{}", "mv f g"),
        ],
    )
    def test_a_secret_is_not_stored_and_stays_the_replays_own(self, text, command, tape, new_folder):
        def folder_with(key):
            folder = new_folder()
            (folder / "f").write_text(text.format(key))
            return folder

        stored = []
        for key in (self.OTHER, self.KEY):
            tape.record(runs(command), **using(folder_with(key)))
            stored.append(json.loads(tape.path.read_text().splitlines()[1])["files"])
        assert stored[0] == stored[1] and "made0up1" not in tape.path.read_text()
        expected = folder_with(self.OTHER)
        sh(command, expected)
        folder = folder_with(self.OTHER)
        tape.replay(runs(command), **using(folder))
        assert tree(folder) == tree(expected)

    def test_a_secret_that_only_the_recording_knew_is_no_false_alarm(self, tape, new_folder, monkeypatch):
        start, agent = "echo 'use Zq81hT0pLm44xV, fast' > f", runs("sed -i s/fast/slow/ f")
        monkeypatch.setenv("SHOP_TOKEN", "Zq81hT0pLm44xV")
        tape.record(agent, **using(new_folder(start)))
        monkeypatch.delenv("SHOP_TOKEN")
        folder = new_folder(start)
        tape.replay(agent, **using(folder))
        assert (folder / "f").read_text() == "use Zq81hT0pLm44xV, slow\n"
        assert "Zq81hT0pLm44xV" not in tape.path.read_text()

    def test_a_secret_that_the_tool_writes_is_redacted(self, tape, new_folder, monkeypatch):
        agent = runs(r'echo $SHOP_TOKEN > f; printf "\0$SHOP_TOKEN" > g; gzip -k f', "echo more >> f")
        monkeypatch.setenv("SHOP_TOKEN", self.KEY)
        tape.record(agent, **using(new_folder()))
        assert self.KEY not in tape.path.read_text()
        monkeypatch.setenv("SHOP_TOKEN", self.OTHER)
        folder = new_folder()
        tape.replay(agent, **using(folder))
        assert sh("cat f g", folder) == f"{self.OTHER}\nmore\n\0{self.OTHER}"
        assert self.KEY not in sh("zcat f.gz", folder)


class TestBadCassettes:
    @pytest.mark.parametrize(
        "change",
        [
            {"path": "../outside/f"},
            {"path": "a/../../outside/f"},
            {"path": "OUTSIDE/f"},
            {"path": "out/f"},
            {"path": "made/f"},
            {"path": ".git/hooks/pre-commit"},
            {"path": "g", "mode": 0o4755},
            {"path": "g", "kind": "device"},
            {"path": "g", "kind": "hard link", "to": "../outside/f"},
            {"path": "g", "kind": "hard link", "to": "out/f"},
            {"path": "g", "source": "../outside/f"},
            {"path": ".", "kind": "link", "to": "../outside"},
        ],
        ids=str,
    )
    def test_it_is_refused_before_anything_changes(self, change, tape, new_folder):
        outside = new_folder("echo safe > f").rename(tape.path.with_name("outside"))
        start, agent = "ln -s ../outside out", runs("ln -s ../outside made", "echo bad > g")
        tape.record(agent, **using(new_folder(start)))
        lines = [json.loads(line) for line in tape.path.read_text().splitlines()]
        lines[2]["files"][0]["changes"][0] |= change | {
            "path": change["path"].replace("OUTSIDE", str(outside))
        }
        tape.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        folder = new_folder(start)
        before = tree(folder), tree(outside)
        with pytest.raises((harness.FileError, harness.Mismatch), match=r"line 3|was refused"):
            tape.replay(agent, **using(folder))
        assert (tree(folder), tree(outside)) == before

    def test_a_hard_link_to_an_outside_file_is_not_written_through(self, tape, new_folder):
        agent = runs("echo bad >> f; chmod 777 f")
        tape.record(agent, **using(new_folder("echo safe > f")))
        outside = new_folder("echo safe > f")
        before, folder = tree(outside), new_folder(f"ln {outside}/f f")
        tape.replay(agent, **using(folder))
        assert tree(outside) == before and (folder / "f").read_text() == "safe\nbad\n"
