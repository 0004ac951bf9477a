"""One past decision under another registry, reusing only the observations that still apply."""

from typing import Literal

from msgspec.structs import replace

from routebook.replay.texts import Texts
from routebook.routing.decide import NeedsAdvice, NeedsMatch, NeedsVerdict, decide
from routebook.routing.discover import lowest_relevant, share_fits
from routebook.routing.registry import Registry
from routebook.routing.requests import request_of
from routebook.routing.state import OpenTask, State
from routebook.schemas.choices import UNKNOWN_NAME, Choice, Match, Observations, Request
from routebook.schemas.events import Decided

Unknown = Literal["would_tie", "needs_text", "needs_strategy"]
Allowed = frozenset[str] | None
Coverage = Literal["same", "narrower", "wider"]


class Contrast:
    """How the other registry differs from one of the past."""

    def __init__(self, past: Registry, other: Registry) -> None:
        self.past, self.other = past, other
        self.has_new_names = bool(other.vocabulary - past.vocabulary)
        self.has_new_pins = not _pins(other) <= _pins(past)
        self.has_unread_newcomer = any(
            name not in past.agents and not (agent.card or agent.skills or agent.examples)
            for name, agent in other.agents.items()
        )
        self.same_matcher = past.settings.matcher == other.settings.matcher
        by_profile = {agent.profile: name for name, agent in other.agents.items()}
        self._heirs = {name: by_profile.get(agent.profile) for name, agent in past.agents.items()}
        self._same_cards = _profiles(past, None) == by_profile.keys()
        self._coverage: dict[tuple[Allowed, Allowed], Coverage] = {}

    def coverage(self, then: Allowed, now: Allowed) -> Coverage:
        """The cards that the matcher would be asked about, against those that it was."""
        if (then, now) not in self._coverage:
            old, new = _profiles(self.past, then), _profiles(self.other, now)
            within = self.same_matcher and new <= old
            same = self._same_cards and new == old
            self._coverage[then, now] = "wider" if not within else "same" if same else "narrower"
        return self._coverage[then, now]

    def renamed(self, match: Match) -> Match:
        """A fit belongs to a card, whichever agent shows it now."""
        fits = [
            fit if fit.skill else replace(fit, agent=self._heirs.get(fit.agent) or "")
            for fit in match.fits
        ]
        return replace(match, fits=tuple(fits))

    def may_hide_a_fit(self, match: Match, allowed: Allowed) -> bool:
        """Whether an agent below the recorded few could be relevant, with some of those gone."""
        from routebook.matching.ranking import MAX_FITS

        if len(match.fits) < MAX_FITS:
            return False
        members = frozenset(self.other.agents) if allowed is None else allowed
        rules, fits = self.other.settings.rules, share_fits(self.other, match, members)
        return match.fits[-1].value >= lowest_relevant(max(fits.values(), default=0), rules)


def _profiles(registry: Registry, names: Allowed) -> set[object]:
    return {registry.agents[name].profile for name in (registry.agents if names is None else names)}


def _pins(registry: Registry) -> set[str]:
    return {*registry.agents, *(agent.uri for agent in registry.agents.values())}


class WhatIf:
    def __init__(self, state: State, other: Registry, texts: Texts) -> None:
        """`state` is the real one, which the caller keeps folding."""
        self._state, self._other, self._texts = state, other, texts
        self._contrast = Contrast(state.registry, other)
        self._words_only = False

    async def suppose(self, event: Decided, task: OpenTask) -> Choice | Unknown:
        if self._contrast.past is not self._state.registry:
            self._contrast = Contrast(self._state.registry, self._other)
        if recorded := event.observed.match:
            self._words_only = not recorded.used_a_model
        request = await self._request(task)
        if request is None or (self._contrast.has_unread_newcomer and request.pin is None):
            return "needs_text"
        supposed, observed = replace(self._state, registry=self._other), Observations()
        while True:
            match decide(supposed, event.task, request, observed, task.declined):
                case Choice() as choice:
                    return choice
                case NeedsMatch(allowed=allowed):
                    if not (match := await self._match(event, task, allowed, supposed)):
                        return "needs_text"
                    observed = replace(observed, match=match)
                case NeedsAdvice() as want:
                    if not self._was_advised(event, task, want):
                        return "needs_strategy"
                    observed = replace(observed, advice=event.observed.advice)
                case NeedsVerdict() as tie:
                    if not self._was_settled(event, task, tie):
                        return "would_tie"
                    observed = replace(observed, verdict=event.observed.verdict)

    async def _request(self, task: OpenTask) -> Request | None:
        """A name that was unknown then is not in the log, and the other registry may know it."""
        request, contrast = task.request, self._contrast
        names = *request.required_skills, *request.preferred_skills, *request.modes
        if not (
            (contrast.has_new_names and UNKNOWN_NAME in (*names, request.trust_domain))
            or (contrast.has_new_pins and request.pin == UNKNOWN_NAME)
        ):
            return request
        if content := await self._texts.task(task.sequence):
            return request_of(content, request.route, self._other, request.conversation)
        return None

    async def _match(
        self, event: Decided, task: OpenTask, allowed: Allowed, supposed: State
    ) -> Match | None:
        contrast, recorded = self._contrast, event.observed.match
        then = self._asked(event, task, Observations())
        coverage = "wider"
        if recorded and isinstance(then, NeedsMatch):
            coverage, recorded = (
                contrast.coverage(then.allowed, allowed),
                contrast.renamed(recorded),
            )
        if coverage == "same":
            return recorded
        if content := await self._texts.task(task.sequence):
            # Where the coordinator went without its model, it would have under these rules too.
            model = "none" if contrast.same_matcher and self._words_only else None
            if match := await self._texts.match(content, allowed, supposed, model):
                return match
        if recorded and coverage == "narrower" and not contrast.may_hide_a_fit(recorded, allowed):
            return recorded
        return None

    def _was_advised(self, event: Decided, task: OpenTask, want: NeedsAdvice) -> bool:
        """A strategy sees the candidates, their scores and the route; all must be as they were."""
        route = task.request.route
        return (
            event.observed.advice is not None
            and self._state.registry.routes.get(route) == self._other.routes.get(route)
            and want == self._asked(event, task, Observations(event.observed.match))
        )

    def _was_settled(self, event: Decided, task: OpenTask, want: NeedsVerdict) -> bool:
        """The same model was asked about the same agents."""
        verdict = event.observed.verdict
        then = self._asked(event, task, replace(event.observed, verdict=None))
        return (
            verdict is not None
            and isinstance(then, NeedsVerdict)
            and set(want.among) in (set(verdict.among), set(then.among))
            and (want.tiebreaker.model, want.may_refuse) == (then.tiebreaker.model, then.may_refuse)
        )

    def _asked(self, event: Decided, task: OpenTask, observed: Observations) -> object:
        return decide(self._state, event.task, task.request, observed, task.declined)
