"""Finds the file that a command's argument refers to."""

import re
from os.path import exists, isdir, isfile
from pathlib import Path

from harness.core.errors import FileError
from harness.runner.options import project_options
from harness.store.lines import display_path
from harness.store.project import cassette_path, find_root

_RUN_ID = re.compile(r"\d{8}T\d+-\w+")


def find_file(file: str) -> Path:
    """Return the file for a path, a cassette's name or a run's id."""
    from harness.store.drafts import drafts_of
    from harness.store.journals import MAX_JOURNALS, runs_folder

    if isfile(file):
        return Path(file)
    if _RUN_ID.fullmatch(file):
        if isfile(journal := runs_folder(find_root(Path.cwd())) / f"{file}.jsonl"):
            return journal
        raise FileError(
            f"This project has no run {file}. It keeps the newest {MAX_JOURNALS}: see `harness runs`."
        )
    folder = find_root(Path.cwd()) / project_options(Path.cwd()).cassettes
    named = cassette_path(file, folder, Path())
    for path in (named, folder / file, Path(file)):
        if exists(path):
            return path
        if path.name and isdir(path.parent) and (drafts := drafts_of(path)):
            raise FileError(
                f"There is no {display_path(path)} yet, but there is a draft: name {display_path(drafts[0])}."
            )
    places = dict.fromkeys([display_path(Path(file)), display_path(named)])
    raise FileError(f"There is no file at {' or '.join(places)}. Check the path.")
