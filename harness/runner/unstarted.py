"""A run that cannot start still gets a journal, so that it is never mistaken for one that has yet to."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from harness.core.errors import HarnessError
from harness.core.events import Ended, Started
from harness.core.version import __version__
from harness.engine.secrets.redaction import Redactor
from harness.runner.options import Options
from harness.store.journals import JournalFile, new_id, runs_folder
from harness.store.lines import shown


@contextmanager
def starting(root: Path, cassette: Path, task: str, options: Options) -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        with suppress(HarnessError):  # The first error is the one to tell.
            redact, now = Redactor(dict(os.environ), options.redact).text, datetime.now(UTC)
            mode = "replay" if options.record == "none" else f"record {options.record}"
            versions = {"harness": __version__}
            started = Started(new_id(now), redact(task), shown(cassette), mode, now, versions, os.getpid())
            with closing(JournalFile(runs_folder(root), started)) as file:
                file.add(Ended(0.0, "failed", redact(f"it could not start: {error}")))
        raise
