"""The effects that a provider applied by itself, by calling a hosted MCP tool during a model call."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

from harness.checks.messages import format_steps
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.journal import Entry, Journal
from harness.core.text import clip, count
from harness.dialects.hosted_calls import HostedCall, hosted_calls, listed_tools


class HostedEffect(NamedTuple):
    """A hosted call that is not a read, and the model call during which it was made."""

    entry: Entry
    call: HostedCall


def hosted_steps(journal: Journal) -> list[Entry]:
    """Return the model calls that arrived, without those that only fetch the reply of an earlier one."""
    return [entry for entry in journal.model_calls if entry.applied and not entry.counted_elsewhere]


def hosted_effects(journal: Journal) -> list[HostedEffect]:
    """Return the hosted calls of tools that neither `reads` lists nor their server marks as read-only."""
    reads = set(journal.baseline.hosted_reads if journal.baseline else ())
    effects = []
    for entry in hosted_steps(journal):
        reads.update(name for name, is_read in listed_tools(entry.reply).items() if is_read)
        effects += [HostedEffect(entry, call) for call in hosted_calls(entry.reply) if call.name not in reads]
    return effects


def no_repeated_hosted_effects(journal: Journal) -> Verdict:
    """Check that the agent did not repeat a model call during which the provider had applied an effect."""
    by_effect: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry, call in hosted_effects(journal):
        if not call.failed:
            by_effect[call.name, json.dumps(call.arguments, sort_keys=True)].append(entry)
    for (name, _), entries in by_effect.items():
        steps = list({entry.index: entry for entry in entries}.values())
        if max(Counter(entry.same_call for entry in steps).values()) > 1:
            tool = clip(name)
            return fail(
                f"The provider ran the hosted tool {tool} {count(len(entries), 'time')}, at "
                f"{format_steps(steps)}, because the agent repeated a model call that had arrived. Switch "
                "off retries for such calls (max_retries=0), or require approval for the tool. "
                f'If it changes nothing, list it in `reads`: reads=["{tool}"].',
                cause=f"the hosted tool {tool} runs again when its model call is retried",
                assumed_effect=tool,
            )
    return PASS
