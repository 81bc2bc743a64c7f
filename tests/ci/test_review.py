import json
import re
import subprocess

import pytest

from harness.core.cassette import CaseResult
from harness.store import accepted
from tests.ci.shop import model as ask
from tests.ci.shop import save, tool
from tests.report.agents import HOSTILE

FIXED = "You are a helpful clerk."


@pytest.fixture
def commit(git):
    def commit():
        git("add", ".")
        git("commit", "--allow-empty", "-m", "change")

    return commit


@pytest.fixture
def review(cli):
    return lambda *words, code=0: cli("diff", "--baseline", "main", *words).exits(code).out


def test_a_typo_in_every_cassette_is_one_cause_on_one_screen(project, commit, review):
    def record(**prompt):
        for number in range(42):
            system = f"Shop {number}. {prompt.get('system', 'You are a helpfull clerk.')}"
            cents = 102500 if prompt and number == 7 else 1025
            steps = ask(f"Refund A{number}", system=system), tool("refund", order=f"A{number}", cents=cents)
            save(project, f"e{number:02}", *steps, ask("Sum up", system=system), output=f"Refunded {cents}.")

    record()
    commit()
    assert "no cassette differs" in review("--exit-code")
    record(system=FIXED)
    out = review("--exit-code", code=1)
    assert out.count("[-helpfull-]{+helpful+}") == 1 and "in 42 cassettes" in out
    assert "e07.jsonl: Refunded [-1025-]{+102500+}" in out and "at $.cents: [-1025-]{+102500+}" in out
    assert "$0.168, as before" in out and len(out.splitlines()) <= 24
    data = json.loads(review("--json"))
    assert [len(item["files"]) for item in data["causes"]] == [42, 1]
    assert data["effects"][0]["files"] == ["cassettes/e07.jsonl"] and data["spend_usd"]["after"] == 0.168
    assert "1 cassette changed" in review("e07") and "Effects: the same" in review("cassettes/e08.jsonl")


def test_what_follows_from_another_reply_is_no_cause(project, commit, review):
    for version in ("old", "new"):
        for name in ("a", "b"):
            draft = f"{name}{version}"
            save(project, name, ask(name, draft, name=version), ask(f"Polish {draft}", name=version))
        if version == "old":
            commit()
    [cause] = json.loads(review("--json"))["causes"]
    assert cause["text"] == "the model request at $.model: [-old-]{+new+}"


def test_one_change_to_many_effects_does_not_hide_a_rare_one(project, commit, review):
    for unit in ("usd", "eur"):
        for order in range(8):
            cents = 9 if (order, unit) == (7, "eur") else 1
            save(project, f"e{order}", tool("refund", order=order, cents=cents, unit=unit))
        if unit == "usd":
            commit()
    common, rare = json.loads(review("--json"))["effects"]
    assert len(common["files"]) == 7 and "and other calls alike" in common["text"]
    assert "at $.cents: [-1-]{+9+}" in rare["text"]


def test_a_recording_made_again_differs_in_nothing(project, commit, review):
    save(project, "a", ask("one"), tool("refund", cents=1, idempotency_key="k1"))
    commit()
    save(project, "a", ask("one"), tool("refund", cents=1, idempotency_key="k2"))
    out = review("--exit-code")
    assert "Answers: the same" in out and "Effects: the same" in out and "Causes" not in out


def test_new_removed_and_renamed_cassettes(project, commit, review, cli):
    save(project, "gone", ask("one"), tool("notify", to="ann"))
    moved = save(project, "before", ask("two"), tool("refund", cents=1))
    project.write("cases.jsonl", '{"input": 1}')
    commit()
    (project / "cassettes/gone.jsonl").unlink()
    moved.unlink()
    project.write("cases.jsonl", '{"input": 2}')
    save(project, "sub/after", ask("two", system=FIXED), tool("refund", cents=2))
    save(project, "fresh", ask("three"), tool("charge", cents=5))
    out = review()
    assert "3 cassettes differ (1 new, 1 removed, 1 renamed)" in out
    assert "cassettes/before.jsonl is now cassettes/sub/after.jsonl" in out and "[-1-]{+2+}" in out
    assert "effect: charge(cents=5)" in out and 'effect: notify(to="ann")' in out
    assert "Removed: 1 cassette" in review("gone")
    assert "[-1-]{+2+}" in cli("gate", "cassettes", "--baseline", "main").exits(1).err


def test_scores_count_unchanged_cases_and_name_the_worse(project, commit, review):
    def record(case, passed):
        save(project, f"set/{case}", ask(case), output=passed, case=CaseResult("test_set", case, passed))

    for case in "abcd":
        record(case, case != "d")
    commit()
    record("a", False)
    record("e", False)
    out = review()
    assert "75.0% (3 of 4) to 40.0% (2 of 5)" in out and "Scores: 1 case got worse" in out
    assert "from pass to fail: a\n" in out and "new and failing: e\n" in out
    assert "to 40.0% (2 of 5)" in review("set/e")


def test_stale_evidence_and_newly_accepted_findings(project, commit, review):
    file = accepted.path_for(save(project, "a", ask("one")))
    known = accepted.Entry("timeout", "ends", "it hangs", "agent")
    accepted.save(file, "test", [known])
    commit()
    save(project, "a", ask("one", system=FIXED), stale="at $.messages[0]: [-helpfull-]{+helpful+}")
    accepted.save(
        file, "test", [known, accepted.Entry("lost_reply", "exactly_once", "refunds twice", "agent")]
    )
    out = review()
    assert "Stale evidence: in 1 cassette" in out
    assert "exactly_once: refunds twice" in out and "it hangs" not in out


def test_only_the_branch_s_own_changes_are_reviewed(project, git, commit, review):
    save(project, "a", ask("one"))
    commit()
    git("branch", "mine")
    save(project, "a", ask("one"), output="Changed on main.")
    commit()
    git("checkout", "mine")
    assert "no cassette differs" in review()


def test_recorded_text_stays_text(project, commit, review):
    text = f"```\n# Title @team {HOSTILE}"
    name = "@team <b> `x`\n"
    save(project, name, ask("one"), output="")
    commit()
    save(project, name, ask("one", system=text), tool("mail", body=text), output=text)
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", review() + review("--markdown"))
    outside = re.sub(r"(?ms)^(`{3,})text\n.*?^\1$", "", review("--markdown"))
    assert "Effects: changed" in outside and not re.search("@team|<b>|<img|# Title", outside)


@pytest.mark.slow
def test_a_huge_review_fits_a_comment_and_counts_what_it_leaves_out(project, commit, review):
    for cents in (1, 2):
        for number in range(12):
            mails = (
                tool("mail", to=f"{number}-{copy}", body="é" * 90, cents=f"{cents}{number:02}{copy}")
                for copy in range(30)
            )
            save(project, f"e{number}", ask("one"), *mails, output=f"{number} " + f"{cents}é" * 200)
        if cents == 1:
            commit()
    comment = review("--markdown")
    effects = comment.partition("### Effects: changed in 12 cassettes")[2]
    [left_out] = re.findall(r"And (\d+) more", effects)
    assert 30_000 < len(comment.encode()) < 65_536 and effects.count("changed mail") + int(left_out) == 360
    assert "And 354 more" in review() and review("--all").count("changed mail") == 360


def test_a_damaged_cassette_is_named_and_the_rest_is_reviewed(project, commit, cli):
    for name in ("a", "b"):
        save(project, name, ask("one"))
    commit()
    save(project, "a", ask("one"), output="Other.")
    project.write("cassettes/b.jsonl", "<<<<<<< HEAD\n")
    project.write("cassettes/c.jsonl", "{")
    done = cli("diff", "--baseline", "main", "--markdown").exits(2)
    assert "NOT REVIEWED: 2 files" in done.out and "Other" in done.out
    assert "cassettes/b.jsonl, line 1: it holds a merge conflict marker" in done.err


def test_bad_input_is_refused(project, git, commit, cli, monkeypatch):
    save(project, "a", ask("one"))
    commit()
    cli("diff", "--baseline", "mian").refuses("no ref called 'mian'")
    cli("diff", "--baseline", "main", "casettes").refuses("no casettes, now or at main")
    assert "--baseline" in cli("diff", "a").exits(2).err and "--baseline" in cli("diff", "--markdown").err

    git("checkout", "-b", "mine")
    commit()
    git("clone", "--depth=1", "--no-single-branch", project.root.as_uri(), "shallow")
    monkeypatch.chdir(project / "shallow")
    cli("diff", "--baseline", "main").refuses("shallow clone", "git fetch --unshallow")
    cli("diff", "--baseline", "HEAD~1").refuses("shallow clone")
    subprocess.run(["git", "fetch", "--quiet", "--unshallow"], check=True)
    cli("diff", "--baseline", "main").exits(0)


@pytest.mark.parametrize("pattern", ["cassettes/", "*.jsonl"])
def test_cassettes_that_git_ignores_are_not_called_unchanged(project, commit, cli, pattern):
    project.write(".gitignore", pattern)
    commit()
    save(project, "a", ask("one"))
    cli("diff", "--baseline", "main").refuses("git ignores cassettes")
