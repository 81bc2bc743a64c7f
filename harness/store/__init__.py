"""Reads and writes the files that the harness keeps.

Recordings:

    cassettes         load and save cassettes
    drafts            hold a recording's exchanges until the recording has succeeded
    run_files         load the cassette and the drafts that a run starts from
    outcomes          store a new outcome, and the requests and names that a replay has accepted
    amendments        add what is learned after a run, such as a judge's calls
    revisions         load a cassette as it was at a git ref
    orphans           list the cassettes that no test uses
    importers         import traces and rows of messages, priced by `imported_prices`
    vcrpy             import and export vcrpy's files

Runs and their results:

    journals          write and load the journal of each run
    cassette_copies   keep the copies of cassettes to which the journals of replays refer
    runs              tell from a journal whether its run is running, ended or dead
    sessions          keep the results of the latest pytest sessions and sweeps
    accepted          read and write the accepted findings of a sweep
    accepted_effects  read and write the acceptance of a cassette's changed effects

Files that the harness only reads:

    project           find the project, its settings and its cassettes
    datasets          read the cases of a data set, with `plain_yaml`
    price_table       look up model prices in genai-prices, with `price_corrections`

These build on each other, from the bytes up:

    file_starts       recognise a file by its first bytes
    text_files        decode a saved file
    lines             parse JSON Lines, and write files safely
    formats           check format versions, and migrate old files
    validation        validate JSON against type annotations
    records           describe each line of a cassette, which `json_schema` publishes
    deltas            store a request as its difference from an earlier one
    payloads          convert requests and replies to and from records
    cassette_format   convert a cassette to and from its lines

This file imports nothing, because the pytest plugin loads parts of the package at start-up.
"""
