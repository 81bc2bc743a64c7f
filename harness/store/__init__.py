"""Reads and writes the files that the harness keeps.

    cassettes    load and save cassettes
    drafts       hold a recording's exchanges until the recording has succeeded
    journals     write and load the journal of each run
    runs         tell from a journal whether its run is running, ended or dead
    orphans      list the cassettes that no test uses
    revisions    load a cassette as it was at a git ref
    importers    import traces and rows of messages, priced by `imported_prices`
    vcrpy        import and export vcrpy's files
    price_table  look up model prices in genai-prices

These build on each other, from the bytes up:

    text_files   decode a saved file
    lines        parse JSON Lines, and write files safely
    formats      check format versions, and migrate old files
    records      validate each line of a cassette
    deltas       store a request as its difference from an earlier one
    payloads     convert requests and replies to and from records

`cassette_copies` keeps the copies of cassettes to which the journals of replays refer.

This file imports nothing, because the pytest plugin loads parts of the package at start-up.
"""
