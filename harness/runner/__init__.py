"""Runs an agent against a cassette, and decides whether the run passed.

One run goes through these steps:

1. A front end (pytest, the command line or plain Python; see `frontend`) asks a `replay.Runner` for a run.
2. The runner describes what was asked for in a `request.RunRequest`.
3. `modes.choose_mode` decides what kind of run that is: `Replaying`, `Recording`, `Scenario`, `Forking` or
   `Trialling`. Everything that depends on the kind of run is a member of its mode, and no other module asks
   which mode it has.
4. `execute.execute` completes the `spec.RunSpec`, opens a `session.Session`, and hands the agent to a driver
   from `drivers`, or to `crash` if the agent is going to be killed.
5. `verdict.decide`, a pure function, turns the journal into a `RunResult`. `execute` returns it, and the
   runner raises its error.

`scenario_runs` makes the extra runs that a scenario may need. `sweep` plans a sweep, and `sweep_policy`
judges it for both pytest and the command line. `options` declares every option once. `replay.Replay`, `run`,
`expect` and `views` are what users see.
"""
