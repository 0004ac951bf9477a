"""What goes into `decide` and what comes out, as the log records it. None of it is user text."""

from typing import Literal

from routebook.schemas.messages import HoldReason, Method
from routebook.schemas.strict import Strict
from routebook.schemas.subjects import DEFAULT_ROUTE

UNKNOWN_NAME = "?"


class Request(Strict, frozen=True, omit_defaults=True, gc=False):
    """What a task asks of routing.

    A name that the configuration does not know is the user's text, and stands as `UNKNOWN_NAME`.
    """

    route: str = DEFAULT_ROUTE
    required_skills: tuple[str, ...] = ()
    preferred_skills: tuple[str, ...] = ()
    trust_domain: str | None = None
    modes: tuple[str, ...] = ()
    pin: str | None = None
    has_text: bool = True
    conversation: str | None = None  # a keyed digest of its name
    deadline: int | None = None  # milliseconds since 1970
    media_types: tuple[str, ...] = ()  # of its parts, each as some card lists it
    makes_request: bool = False  # a turn that is worded as a question, a command or a wish
    is_child: bool = False  # of a split task; it is never split again


class Fit(Strict, frozen=True, array_like=True, gc=False):
    """How well the text fits an agent, from 0 to `ONE`.

    The fit is shared by every agent that offers `skill` (a case-folded skill id). Where that is
    empty, it is shared by the copies of the agent's card.
    """

    agent: str
    skill: str
    value: int


class Part(Strict, frozen=True, array_like=True, gc=False):
    """One of several requests in a text: the characters that it spans, and its best fit."""

    start: int
    end: int
    fit: Fit
    probability: int


class Match(Strict, frozen=True, omit_defaults=True, gc=False):
    matcher: str
    fits: tuple[Fit, ...]  # the best few, best first; the rest count as 0
    # For each fit, the probability that the agents who share it are right for the text.
    probabilities: tuple[int, ...] = ()
    parts: tuple[Part, ...] = ()  # in order, where the text has requests for different agents

    @property
    def used_a_model(self) -> bool:
        """Whether a sentence model took part. The name is then `words/2+<model>`, not `words/2`."""
        return "+" in self.matcher


class Note(Strict, frozen=True):
    """Points to text that is kept in the note stream."""

    sequence: int
    digest: str


class Tokens(Strict, frozen=True):
    input: int
    output: int

    @classmethod
    def of(cls, input: int | None, output: int | None) -> "Tokens":
        """Build it from the counts that an LLM or a strategy reported, limited to a sane range."""
        return cls(*(min(max(0, int(count or 0)), 10**9) for count in (input, output)))


class Verdict(Strict, frozen=True, omit_defaults=True):
    """What an LLM said. With neither `pick` nor `failure`, it said that no agent fits."""

    among: tuple[str, ...]
    pick: str | None = None
    failure: str | None = None  # a code, such as no_key or timeout
    model: str | None = None
    tokens: Tokens | None = None
    note: Note | None = None
    requests: int = 0  # how many it found in the text; 0 if it did not say
    rewritten: Note | None = None  # those requests, as a JSON list, if there are several


class Advice(Strict, frozen=True, omit_defaults=True):
    """What a strategy said: its ranking and, where it has a decide stage of its own, its pick."""

    ranking: tuple[tuple[str, int], ...] = ()  # (agent, composite), best first
    decided: bool = False
    pick: str | None = None
    confidence: int = 0
    failure: str | None = None  # a code, such as absent or timeout
    tokens: Tokens | None = None
    insists: bool = False  # it was told that its pick is down or paused
    note: Note | None = None


class Review(Strict, frozen=True, omit_defaults=True):
    """What a reviewer chose for a held task."""

    agent: str | None  # None: the task is denied
    by: str = ""  # self-declared, unless `authenticated`
    authenticated: bool = False
    request: str = ""  # a digest of the request's id, so that a repeat of it decides nothing


class Observations(Strict, frozen=True, omit_defaults=True, gc=False):
    """Answers from outside. Replay takes them as recorded."""

    match: Match | None = None
    advice: Advice | None = None
    verdict: Verdict | None = None
    review: Review | None = None

    @property
    def notes(self) -> list[Note]:
        """All that the answers keep in the note stream."""
        advice, verdict = self.advice, self.verdict
        found = advice and advice.note, verdict and verdict.note, verdict and verdict.rewritten
        return [note for note in found if note]


class Scores(Strict, frozen=True, array_like=True, gc=False):
    """One candidate's scores, each from 0 to `ONE`."""

    agent: str
    composite: int
    capability_fit: int
    cost_fit: int
    latency_fit: int
    trust_compatibility: int
    historical_performance: int


Reason = Literal[
    "missing_skill",
    "trust_domain",
    "declined",
    "not_pinned",
    "route_removed",
    "no_card",
    "not_relevant",
    "input_mode",
    "down",
    "paused",
    "conversation",
    "strategy",
    "tiebreak",
    "unsure",
    "review",
]


class Choice(Strict, frozen=True, omit_defaults=True, gc=False):
    """The outcome of `decide`. Replay compares all of it."""

    agent: str | None
    method: Method
    confidence: int
    scores: tuple[Scores, ...] = ()
    rejected: tuple[tuple[str, Reason], ...] = ()  # the nearest first
    rejected_counts: tuple[tuple[Reason, int], ...] = ()
    cause: str | None = None  # why the tiebreaker or the strategy failed
    unsure: bool = False  # the confidence is below `min_confidence`, or `also` is set
    shared_by: Literal["load", "share"] | None = None  # the rule that picked among equal agents
    held: HoldReason | None = None  # if set, `agent` is only proposed, and a reviewer decides
    also: tuple[str, ...] = ()  # the other agents that a part of the text asks for
    children: int = 0  # how many tasks this one is split into

    @property
    def ends_task(self) -> bool:
        return self.agent is None and self.held is None and not self.children
