"""Keeps a run's files in step with its journal, and takes each secret out of them as soon as it is known."""

from contextlib import suppress

from harness.core.errors import FileError
from harness.core.events import Answered, Event, Started
from harness.core.journal import Journal
from harness.engine.secrets.late import StoredText, without_known_secrets, without_late_secrets
from harness.engine.secrets.redaction import Redactor
from harness.runner.recording import Writer
from harness.runner.spec import RunSpec
from harness.store import journals
from harness.store.cassette_copies import holds
from harness.store.journals import JournalFile, runs_folder


class RunStorage:
    """Keeps the journal's file, and whatever else the mode writes, in step with the journal.

    The journal in memory is redacted again only when the run ends, because other threads hold parts of it.
    Until then the files are written from a redacted copy.
    """

    def __init__(self, spec: RunSpec, started: Started, redactor: Redactor) -> None:
        replayed = None if spec.mode.writes_cassette else spec.mode.cassette
        copy = journals.copy_of(replayed) if replayed else None
        self._copy = copy
        if copy is not None and any(holds(copy.content, form) for form in redactor.forms_since(0)):
            copy = None
        self.journal_file = JournalFile(runs_folder(spec.root), started, copy)
        self._secrets_not_in_copy = redactor.known_count
        try:
            self._writer: Writer | None = spec.mode.open_writer(started.task)
        except BaseException:
            self.journal_file.close()
            raise
        self._cassette = spec.mode.path
        self._writes_cassette = spec.mode.writes_cassette
        self._redactor = redactor
        self._secrets_known = redactor.learned
        self._stored_text = StoredText(redactor)
        self._events_before_last_secret = 0
        self._events_stored = 0
        self._unredacted_steps = 0
        """In memory, the steps before this one may hold a secret that the files have lost."""
        self.notes: list[str] = []
        """Tells the user of earlier journals that have kept a secret."""

    def add(self, event: Event, journal: Journal) -> None:
        """Store the journal's newest event. The pipeline turns a FileError into a problem of the run."""
        try:
            self._store(event, journal)
        except FileError:
            self._events_stored = len(journal.events)
            raise
        self._events_stored = len(journal.events)

    def remove_late_secrets(self, journal: Journal) -> Journal:
        """Return the journal with every known secret redacted, and rewrite the files if it changed."""
        self._note_new_secrets(journal)
        if self._copy_holds_new_secret():
            with suppress(FileError):
                self._rewrite(without_known_secrets(journal, self._redactor))
        self._redact_earlier_runs()
        early_events = self._events_before_last_secret
        is_kept = self._writes_cassette or any(entry.evidence == "live" for entry in journal.entries)
        # Replayed exchanges were redacted without today's environment and `redact` option.
        is_mixed = is_kept and any(entry.evidence != "live" for entry in journal.entries)
        if not early_events and not is_mixed:
            return journal
        redacted = without_late_secrets(journal, self._redactor, early_events, is_kept=is_kept)
        if redacted is not journal:
            with suppress(FileError):  # Storing the recording comes next, and reports a full disk.
                self._rewrite(redacted)
        return redacted

    def _redact_earlier_runs(self) -> None:
        """Redact the journals of the cassette's earlier runs, if the cassette is new or holds a secret."""
        file, copy = self.journal_file, self._copy
        folder = file.path.parent
        is_left = copy is not None and file.copy is None and (folder / copy.name).exists()
        if not (self._writes_cassette or file.is_copy_new or is_left) or not self._redactor.known_count:
            return
        earlier = [other for other in journals.headers_of(self._cassette, folder) if other.path != file.path]
        if any(other.copy or self._writes_cassette for other in earlier):
            from harness.runner.earlier_runs import redact_journals

            self.notes = redact_journals(earlier, self._redactor, is_recording=self._writes_cassette)

    def _note_new_secrets(self, journal: Journal) -> bool:
        if self._redactor.learned == self._secrets_known:
            return False
        self._secrets_known, self._events_before_last_secret = self._redactor.learned, len(journal.events)
        return True

    def _copy_holds_new_secret(self) -> bool:
        """Return whether the journal's copy of the cassette holds a secret learned since the last call."""
        copy, checked = self.journal_file.copy, self._secrets_not_in_copy
        self._secrets_not_in_copy = self._redactor.known_count
        if copy is None or checked == self._secrets_not_in_copy:
            return False
        return any(holds(copy.content, form) for form in self._redactor.forms_since(checked))

    def _store(self, event: Event, journal: Journal) -> None:
        # An interrupt can come between an event and its lines, and later lines would refer to those.
        is_behind = self._events_stored < len(journal.events) - 1
        is_new = self._note_new_secrets(journal)
        is_late = is_new and self._stored_text.holds_new_secret(journal)
        try:
            if (
                is_late
                or (is_new and self._copy_holds_new_secret())
                or self._would_store_secret(event, is_behind)
            ):
                self._unredacted_steps = len(journal.entries)
                redacted = without_known_secrets(journal, self._redactor)
                self._rewrite(redacted, event)
                if is_late and self._writes_cassette:
                    from harness.runner.earlier_runs import redact_drafts

                    redact_drafts(self._cassette, self._redactor)
                    self._redact_earlier_runs()
            else:
                self._append(event, journal, is_behind)
        finally:
            if journal.ended is not None:
                self.journal_file.close()

    def _would_store_secret(self, event: Event, is_behind: bool) -> bool:
        if is_behind and self._unredacted_steps:
            return True
        if self._writer is None or not isinstance(event, Answered):
            return False
        if self._unredacted_steps and (event.index < self._unredacted_steps or not self._writes_cassette):
            return True  # A draft stores a request with its reply, and a branch is always stored whole.
        return event.evidence != "live" and without_known_secrets(event, self._redactor) is not event

    def _append(self, event: Event, journal: Journal, is_behind: bool) -> None:
        try:
            if self._writer is not None:
                self._writer.add(event, journal, is_behind=is_behind)
        finally:
            if is_behind:
                self.journal_file.replace(journal)
            elif isinstance(event, Answered) and event.evidence != "live" and self._may_repeat_secret(event):
                self._add_redacted(event, journal)
            else:
                self.journal_file.add(event)

    def _add_redacted(self, event: Answered, journal: Journal) -> None:
        redacted = without_known_secrets(event, self._redactor)
        if redacted is not event and self.journal_file.copy is not None:  # The copy has it in another form.
            self._rewrite(without_known_secrets(journal, self._redactor))
        else:
            self.journal_file.add(redacted)

    def _may_repeat_secret(self, event: Answered) -> bool:
        """Return whether a replayed reply may hold a value that only this run knows to be a secret."""
        return event.reply is not None and self._redactor.may_hold_known(event.reply)

    def _rewrite(self, journal: Journal, newest: Event | None = None) -> None:
        """Write every file again. A journal that cannot be rewritten is deleted, since it holds a secret."""
        try:
            self.journal_file.replace(journal)
        except FileError:
            self.journal_file.delete()
            raise
        finally:
            if self._writer is not None and newest is not None:
                self._writer.add(newest, journal, is_behind=True)
            elif self._writer is not None:
                self._writer.secrets_removed(journal)
