"""Gives a task's text a fit and a probability for each agent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from routebook.matching.classifier import learn
from routebook.matching.examples import Example, select_examples
from routebook.matching.models import NO_MODELS, Models
from routebook.matching.ranking import Allowed
from routebook.matching.reading import read_tasks
from routebook.schemas.agents import Agent
from routebook.schemas.choices import Fit, Match

VERSION = "words/2"


class Overlap(NamedTuple):
    agent: str
    text: str  # from that agent's card
    rival: Fit


class Matcher:
    """Learns from the agents' cards and from examples. Every method blocks, and none downloads."""

    def __init__(
        self, agents: Iterable[Agent], models: Models = NO_MODELS, examples: Iterable[Example] = ()
    ) -> None:
        # For the whole process: these products are small, and idle BLAS threads spin.
        threadpool_limits(1, "blas")
        self.name = "+".join([VERSION, *(encoder.name for encoder in models.loaded)])
        agents = list(agents)
        examples = select_examples(examples, {agent.name for agent in agents})
        self._classifier = learn(agents, models, models.with_vectors(examples))
        self._has_unread_examples = models.needs_multilingual_to_learn(examples)

    @property
    def needs_multilingual(self) -> bool:
        """Whether a card, an example or a text so far needs the multilingual model, not loaded."""
        classifier = self._classifier
        return bool(classifier and (classifier.needs_multilingual or self._has_unread_examples))

    def match_many(
        self, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> list[Match]:
        """Return one Match for each text, among its allowed agents (None: all)."""
        if not (classifier := self._classifier):
            return [Match(self.name, ()) for _ in texts]
        batches: dict[frozenset[str] | None, list[str]] = defaultdict(list)
        for text, among in zip(texts, allowed, strict=True):
            batches[among].append(text)
        readings = {
            among: iter(read_tasks(classifier, batch, classifier.allowed(among)))
            for among, batch in batches.items()
        }
        return [Match(self.name, *next(readings[among])) for among in allowed]

    def overlaps(self) -> Iterator[Overlap]:
        """Match each skill and description as a task that only other cards may have."""
        if not (classifier := self._classifier):
            return
        topics, everyone = classifier.topics, classifier.allowed(None)
        for topic in topics.all:
            text, is_example = next(iter(topic.texts.items()))
            others = everyone.cards[~topics.mask(topic.cards)[everyone.cards]]
            if not is_example and len(others):
                fits, _ = classifier.read(text, Allowed(everyone.names, others)).listing()
                for rival in fits[:1]:
                    yield Overlap(topics.agents[topic.cards[0]][0], text, rival)
