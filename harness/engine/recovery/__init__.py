"""Injects faults into a replay, and answers the calls that the agent makes while it recovers.

A scenario starts as a strict replay. Once a fault has fired, the agent may retry, check what happened or ask
the model what to do, and the cassette's trunk does not hold all of those calls. `source.RecoverySource` tries
these answers in order:

1. A recorded exchange from the trunk or from the scenario's branch. An exchange may be served again for a
   retry, but a read is served only while `freshness` finds that its recorded reply is still true.
2. The user's `answers` option, or an empty success for an escalation (`unrecorded_calls`).
3. A scripted stand-in for the model, which either retries or carries on (`stand_ins`). With it come answers
   to reads that have spoiled arguments or may be stale (`doubtful_reads`).
4. The real call, but only while a branch is being recorded. A new effect also needs `allow_effects`.

If none of them applies, the run has left the recording and is inconclusive. Calls that are declared `live`
really run, as in any replay.

The stand-in is made of these parts:

- `words` reads a request in a way that does not depend on its format.
- `script` says which recorded turn follows which, and `places` which turn of the run a request continues.
- `progress` says what became of the calls that a turn asked for.
- `apologies` and `summaries` write the replies that the recording does not hold.

The other modules:

- `injector` decides which fault fires on which call, and how long each delivery takes.
- `credentials` and `lost_ids` carry the `expired` and `forget` faults through the rest of the run.
- `concurrent_calls` finds the recorded calls that may have been in progress at the same time.
- `call_ids` translates the tool-call ids in a tool's arguments and result after the model has asked again.
- `baseline` summarises the clean run, which the checks compare the scenario with. `clean_results` adds
  what its tool calls returned, and `live_effects` lines its effects up with those that really ran.
"""
