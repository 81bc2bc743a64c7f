"""Decides how each of an agent's calls is answered, and records the result in the journal.

The engine does no I/O of its own. A tap hands it a request, and it either returns the reply to deliver or
tells the tap to make the real call. Every call goes through `pipeline.Pipeline` in the same order:

1. `intake` decodes the request (`encodings`, `bodies`, `multipart`) and redacts it (`secrets`, `rewrite`).
   `archives` and `checksums` keep a packed body, and the checksums of a body, valid when it is rewritten.
2. `tool_registry` says whether the call is a read or an effect (`operations`, `read_commands`), and the
   attempt is added to the journal.
3. `ceilings` refuses the call if the run has reached `max_calls` or `max_spend`. `reservations` queues a live
   model call while those in flight may use up the rest.
4. The run's source finds the answer, with the help of the `matching` package. Before a call goes to a live
   model, `stored_history` writes out the turns that the provider does not hold.
5. The true reply is added to the journal with its cost (`answer_events`, `meter`).
6. In a fault scenario, `recovery.injector` may replace or delay the reply.
7. The tap delivers the reply in its turn (`call_order`), and the journal records how that ended (`calls`).

The source is what differs between the kinds of run:

- `sources.ReplaySource` answers from the cassette, and treats any other request as a miss. The `traces`
  package lets it replay an imported trace.
- `accepting.AcceptingSource` replays for an update, and accepts the requests that have changed.
- `verifying.VerifyingSource` replays, but also runs each read and compares it with its recording.
- `refresh.source.RefreshSource` makes real calls, but reuses replies that were already paid for.
- `recovery.source.RecoverySource` replays until a fault fires, and then answers the agent's recovery.
- `forking.ForkSource` replays up to a given step, and then uses a live model (with `edits`, if any).

`discovery` tracks the tools that were not declared, and ends a replay in which one would run unseen.
`renames` recognises a function or class that has been renamed since the recording, and `outputs` finds the
ids and times by which a run's output may differ from the stored one.
`model_calls`, `turns`, `unseen_tools` and `recorded_tools` inspect model calls. The checks and reports use
some of them too.
"""
