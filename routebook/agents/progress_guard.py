"""Keeps a secret out of live progress when it is split across updates."""

from routebook.agents.answers import ProgressUpdate
from routebook.agents.redaction import PLACEHOLDER, Redactor
from routebook.agents.shapes import texts


class ProgressGuard:
    """Holds updates back while their text ends like the start of a secret.

    If a secret follows, no more progress is passed on. The Result has the rest, redacted.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._held: list[ProgressUpdate] = []
        self._tails: dict[str | None, str] = {}  # the latest text of each artifact, and of statuses
        self._suspect: set[str | None] = set()
        self._has_seen_a_secret = False

    def filter(self, updates: list[ProgressUpdate]) -> list[ProgressUpdate]:
        """Return the updates that may be relayed now, in their order."""
        passed: list[ProgressUpdate] = []
        for update in updates:
            self._read(update.artifact_id, "".join(texts(update.parts)))
            if self._has_seen_a_secret:
                break
            self._held.append(update)
            if not self._suspect:
                passed += self._held
                self._held = []
        return passed

    def _read(self, source: str | None, piece: str) -> None:
        redactor, text = self._redactor, self._tails.get(source, "") + piece
        # An update may repeat all the text so far, and then holds the secret already redacted.
        is_repeated = source in self._suspect and PLACEHOLDER in piece
        self._has_seen_a_secret |= is_repeated or redactor.redact_answer(text) != text
        self._tails[source] = tail = text[-redactor.longest_spelling :]
        if redactor.may_end_inside_a_secret(tail):
            self._suspect.add(source)
        else:
            self._suspect.discard(source)
