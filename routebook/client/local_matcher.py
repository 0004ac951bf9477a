"""The matcher of a router that runs in the caller's process."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from routebook.client.fitting import TEXTS_AT_ONCE, Notify, download_reporter, pause_after
from routebook.matching.examples import Example, select_examples
from routebook.matching.matcher import Matcher
from routebook.matching.models import NO_MODELS, Models, ModelUnavailable, load_models
from routebook.schemas.agents import Agent
from routebook.schemas.choices import Match
from routebook.schemas.rules import Matching

Inputs = Callable[[], tuple[list[Agent], list[Example]]]
Advance = Callable[[int], None]

_RETRY_S = 60.0


class LocalMatcher:
    """A matcher that loads its models when they are first needed. Threads may share it."""

    def __init__(self, settings: Matching, inputs: Inputs, notify: Notify) -> None:
        self._settings, self._inputs, self._notify = settings, inputs, notify
        self._models: Models | None = None
        self._matcher: Matcher | None = None
        self._vectors: dict[str, Mapping[str, bytes]] = {}
        self._fitting = threading.RLock()
        self._retry_at = self._refit_at = 0.0
        self._refit_timer: threading.Timer | None = None

    @property
    def matcher(self) -> Matcher:
        if self._matcher is None or (self._models is None and time.monotonic() > self._retry_at):
            with self._fitting:
                if self._matcher is None or (self._models is None and self._load_main()):
                    return self.refit()
        assert self._matcher
        return self._matcher

    def match(self, text: str, allowed: frozenset[str] | None) -> Match:
        matcher = self.matcher
        [match] = matcher.match_many([text], [allowed])
        if matcher.needs_multilingual and time.monotonic() > self._retry_at:
            with self._fitting:
                matcher = self.refit() if self._load_multilingual() else self.matcher
            [match] = matcher.match_many([text], [allowed])
        return match

    def prepare_for(self, texts: Iterable[str]) -> None:
        """Load every model that the texts need, so that all are read by the same matcher."""
        with self._fitting:
            self._load_main()
            is_needed = self._models and self._models.needs_multilingual(texts)
            if (is_needed and self._load_multilingual()) or self._matcher is None:
                self.refit()

    def refit(self, advance: Advance = lambda steps: None) -> Matcher:
        """Fit to the examples as they are now. The old matcher serves other threads meanwhile."""
        with self._fitting:
            self._load_main()
            agents, every = self._inputs()
            examples = [
                each._replace(vectors=self._vectors.get(each.text, {}))
                for each in select_examples(every, {agent.name for agent in agents})
            ]
            advance(len(every) - len(examples))
            if self._models and self._models.needs_multilingual_to_learn(examples):
                self._load_multilingual()
            models, embedded = self._models or NO_MODELS, []
            for start in range(0, len(examples), TEXTS_AT_ONCE):
                embedded += models.with_vectors(examples[start : start + TEXTS_AT_ONCE])
                advance(len(embedded) - start)
            self._vectors = {each.text: each.vectors for each in embedded}
            began = time.monotonic()
            self._matcher = Matcher(agents, models, embedded)
            self._refit_at = time.monotonic() + pause_after(time.monotonic() - began)
            return self._matcher

    def refit_later(self) -> None:
        """Fit in the background, together with whatever else is learned until then."""
        if self._refit_timer is None:
            self._refit_timer = threading.Timer(self._refit_at - time.monotonic(), self._on_timer)
            self._refit_timer.daemon = True
            self._refit_timer.start()

    def close(self) -> None:
        if self._refit_timer:
            self._refit_timer.cancel()

    def _on_timer(self) -> None:
        with self._fitting:
            self._refit_timer = None
            if time.monotonic() < self._refit_at:  # another fit ended since the timer was set
                self.refit_later()
            else:
                self.refit()

    def _load_main(self) -> bool:
        load = partial(load_models, self._settings)
        return self._models is None and self._load(load, "routing on words alone")

    def _load_multilingual(self) -> bool:
        if not (self._models and self._models.pending):
            return False
        return self._load(self._models.with_multilingual, "other languages are unsure")

    def _load(self, load: Callable[..., Models], meanwhile: str) -> bool:
        """Return whether the models have changed. A failure is tried again after a while."""
        if time.monotonic() < self._retry_at:
            return False
        try:
            self._models = load(progress=download_reporter(self._notify))
        except ModelUnavailable as error:
            self._notify(f"{error}; {meanwhile}")
            self._retry_at = time.monotonic() + _RETRY_S
            return False
        return True
