"""Makes one past decision under another registry, with the observations that still apply."""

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


class RegistryChange:
    """How the other registry differs from one of the past."""

    def __init__(self, past: Registry, other: Registry) -> None:
        self.past, self.other = past, other
        self.has_new_names = bool(other.vocabulary - past.vocabulary)
        self.has_new_pins = not _pins(other) <= _pins(past)
        self.has_new_agent_without_card = any(
            name not in past.agents and not (agent.card or agent.skills or agent.examples)
            for name, agent in other.agents.items()
        )
        self.same_matcher = past.settings.matcher == other.settings.matcher
        by_profile = {agent.profile: name for name, agent in other.agents.items()}
        self._renamed = {name: by_profile.get(agent.profile) for name, agent in past.agents.items()}
        self._same_cards = _profiles(past, None) == by_profile.keys()
        self._coverage: dict[tuple[Allowed, Allowed], Coverage] = {}

    def coverage(self, then: Allowed, now: Allowed) -> Coverage:
        """Compare the cards that the matcher would now be asked about with those of the past."""
        if (then, now) not in self._coverage:
            old, new = _profiles(self.past, then), _profiles(self.other, now)
            within = self.same_matcher and new <= old
            same = self._same_cards and new == old
            self._coverage[then, now] = "wider" if not within else "same" if same else "narrower"
        return self._coverage[then, now]

    def renamed(self, match: Match) -> Match:
        """Return the match with each fit under the name of the agent that now has its card."""
        fits = [
            fit if fit.skill else replace(fit, agent=self._renamed.get(fit.agent) or "")
            for fit in match.fits
        ]
        return replace(match, fits=tuple(fits))

    def may_hide_a_fit(self, match: Match, allowed: Allowed) -> bool:
        """Whether an agent could be relevant now whose fit was too low to be logged."""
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
        self._change = RegistryChange(state.registry, other)
        self._words_only = False

    async def decide_again(self, event: Decided, task: OpenTask) -> Choice | Unknown:
        if self._change.past is not self._state.registry:
            self._change = RegistryChange(self._state.registry, self._other)
        if recorded := event.observed.match:
            self._words_only = not recorded.used_a_model
        request = await self._request(task)
        if request is None or (self._change.has_new_agent_without_card and request.pin is None):
            return "needs_text"
        trial_state, observed = replace(self._state, registry=self._other), Observations()
        while True:
            match decide(trial_state, event.task, request, observed, task.declined):
                case Choice() as choice:
                    return choice
                case NeedsMatch(allowed=allowed):
                    if not (match := await self._match(event, task, allowed, trial_state)):
                        return "needs_text"
                    observed = replace(observed, match=match)
                case NeedsAdvice() as needs:
                    if not self._was_advised(event, task, needs):
                        return "needs_strategy"
                    observed = replace(observed, advice=event.observed.advice)
                case NeedsVerdict() as tie:
                    if not self._was_settled(event, task, tie):
                        return "would_tie"
                    observed = replace(observed, verdict=event.observed.verdict)

    async def _request(self, task: OpenTask) -> Request | None:
        """Return the task's request, from its text if the log left out a name that is now known."""
        request, change = task.request, self._change
        names = *request.required_skills, *request.preferred_skills, *request.modes
        if not (
            (change.has_new_names and UNKNOWN_NAME in (*names, request.trust_domain))
            or (change.has_new_pins and request.pin == UNKNOWN_NAME)
        ):
            return request
        if content := await self._texts.task(task.sequence):
            reread = request_of(content, request.route, self._other, request.conversation)
            return replace(reread, is_child=request.is_child)
        return None

    async def _match(
        self, event: Decided, task: OpenTask, allowed: Allowed, trial_state: State
    ) -> Match | None:
        change, recorded = self._change, event.observed.match
        then = self._asked(event, task, Observations())
        coverage = "wider"
        if recorded and isinstance(then, NeedsMatch):
            coverage, recorded = change.coverage(then.allowed, allowed), change.renamed(recorded)
        if coverage == "same":
            return recorded
        if content := await self._texts.task(task.sequence):
            # If the coordinator could not load its model then, match on words alone here too.
            model = "none" if change.same_matcher and self._words_only else None
            if match := await self._texts.match(content, allowed, trial_state, model):
                return match
        if recorded and coverage == "narrower" and not change.may_hide_a_fit(recorded, allowed):
            return recorded
        return None

    def _was_advised(self, event: Decided, task: OpenTask, needs: NeedsAdvice) -> bool:
        """Whether the strategy was asked about the same candidates, scores and route."""
        route = task.request.route
        return (
            event.observed.advice is not None
            and self._state.registry.routes.get(route) == self._other.routes.get(route)
            and needs == self._asked(event, task, Observations(event.observed.match))
        )

    def _was_settled(self, event: Decided, task: OpenTask, needs: NeedsVerdict) -> bool:
        """Whether the same LLM was asked about the same agents."""
        verdict = event.observed.verdict
        then = self._asked(event, task, replace(event.observed, verdict=None))
        return (
            verdict is not None
            and isinstance(then, NeedsVerdict)
            and set(needs.among) in (set(verdict.among), set(then.among))
            and (needs.tiebreaker.model, needs.may_refuse)
            == (then.tiebreaker.model, then.may_refuse)
        )

    def _asked(self, event: Decided, task: OpenTask, observed: Observations) -> object:
        return decide(self._state, event.task, task.request, observed, task.declined)
