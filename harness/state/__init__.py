"""Watches files, database rows and command output during a run, and reverts the run's changes.

Each entry of the option `watch` becomes a *source*. Reading a source gives its *items*, which are files,
rows or lines. A *snapshot* stores the items from before the run. The run then *scans* the sources from time
to time, and appends each change to the snapshot file together with who made it.

    watches       turns the option `watch` into sources
    source        the base class, implemented in folders, commands and databases
    sql           the differences between SQLite, PostgreSQL and other databases
    copies        stores file contents by their hash
    encryption    encrypts the copies and the snapshot's lines
    snapshots     the snapshot file
    write_log     reads the writes that the run's own code has announced
    file_writes   decides whether those writes account for a change to a file, as row_writes does for a row
    tracker       scans during a run, and attributes each change
    histories     collects the changes to each item after a run
    revert        the entry point of revert, which uses revert_plan, revert_files, revert_rows and backup
    retention     removes old snapshots

A cassette stores what each tool call changed in a watched folder, and a replay makes those changes again.

    call_claims       decides which running call made a change
    file_contents     fingerprints and edits that hold no secret, which use line_masks and line_diff
    change_recording  describes a call's changes, and the folder's start
    change_replay     checks both against the folder, and works out what to write
    folder_writer     writes it, without ever leaving the folder
    file_opens        tells whether anything has read a git repository that a replay left as it was
    folder_locks      keeps parallel scenarios from sharing the folder

Revert follows three rules. It undoes only changes that are known, or declared by the user, to be the run's.
It touches an item only if the item is still exactly as the run left it. It backs up what it overwrites.
"""
