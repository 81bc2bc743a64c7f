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

The other modules, by subject:

    What users see      replay, run, expect, views, conversation, turn, user_checks, intents
    Options             options declares each once, keywords is generated from it, tools and pins resolve some
    During a run        storage, skipping, watch, workspace, git_history, reach, places, machine, suite_budget
    Recordings          recording, refresh, failed_recordings, estimate, found_tools, earlier_runs
    Imported cassettes  vcrpy_tools, traces
    Scenarios           scenarios aims faults and records branches, scenario_runs makes any extra runs
    Sweeps              sweep plans one, sweep_policy judges it, with findings and acceptance
    Conversations       conversation_driver, app_server, last_turn
    Other kinds of run  forks, trials, judging, serve, capture
    Next steps          advice, change_advice, other_cassettes

Two rules are tested: only `modes` asks which kind of run it has, and a plain replay runs code in at most 14
files of this package. So what only some runs need belongs in a module that the others never call.
"""
