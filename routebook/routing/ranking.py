"""The candidates of one decision: who they are, in what order, and who was left out."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from msgspec.structs import replace

from routebook.routing.compiled import CompiledRequest
from routebook.routing.discover import Rejection, list_rejections, probability_of, share_fits
from routebook.routing.score import Order, rank
from routebook.routing.sharing import are_equal, most_reliable, pick_among_equals, pseudo_random
from routebook.routing.state import State
from routebook.schemas.agents import Card
from routebook.schemas.choices import Advice, Choice, Match, Part, Reason, Request, Scores
from routebook.schemas.messages import Method
from routebook.schemas.rules import ONE

# Logged decisions depend on this: a change needs a new rules version (versions.py).
_WEIGHED_FOR_LOAD = 16  # in a large pool: this many of the best, and as many at random


def _takes(card: Card, media_types: tuple[str, ...]) -> bool:
    modes = card.input_modes
    if not modes or "*/*" in modes:
        return True
    return all(one in modes or one.partition("/")[0] + "/*" in modes for one in media_types)


def _drawn_from(order: Order, task_id: str) -> Order:
    """Return `_WEIGHED_FOR_LOAD` evenly spaced entries, from a random start and around the end."""
    first, step = pseudo_random(task_id, b"equals") % len(order), len(order) // _WEIGHED_FOR_LOAD
    to_the_end = order[first::step]
    return (to_the_end + order[(first - len(order)) % step :: step])[:_WEIGHED_FOR_LOAD]


class CandidateRanking:
    """The working data of one call of `decide`. It starts with no candidates."""

    def __init__(self, state: State, compiled: CompiledRequest, task_id: str) -> None:
        self._state, self._compiled, self.task_id = state, compiled, task_id
        self.registry, self.route, self.pool = state.registry, compiled.route, compiled.pool
        self.rules, self.behavior = compiled.rules, compiled.behavior
        self.scores: dict[str, Scores] = {}  # of every agent that has been a candidate
        self._order: Order = []
        self._dropped: list[Rejection] = []
        self._left_out_for: Reason = "not_relevant"

        self.match: Match | None = None
        self.fits: dict[str, int] | None = None  # None where the text plays no part
        self.parts: tuple[Part, ...] = ()  # the text's requests, if it has several
        self._skills_named = False
        # Whether confidence is a probability. It is not for a match that 0.1.0 logged.
        self.is_calibrated = self.behavior.asks_when_unsure
        self.highest_confidence = ONE  # lower where a turn may belong to the agent that it leaves
        self._confidence: int | None = None  # where it does not come from the match

        self.bound_by: Method | None = None  # a pin or a conversation names the only candidate
        self._bound_agent = ""
        self.has_followed_strategy = False
        self.is_refused = False  # the strategy left no candidate
        self._is_overruled = False  # the strategy put another agent first

    # Who the candidates are

    def read_match(self, match: Match, request: Request) -> None:
        self.match, self._skills_named = match, bool(request.required_skills)
        self.fits, self.parts = share_fits(self.registry, match, self.pool.members), match.parts
        if len(match.probabilities) != len(match.fits):
            self.is_calibrated = False

    def enter(self, names: list[str], others: Reason = "not_relevant") -> None:
        """Make these the candidates. The rest of the pool is out for the reason `others`."""
        self.scores = self._scores_of(names)
        self._order, self._left_out_for, self.bound_by = rank(self.scores), others, None
        if self._dropped:
            self._dropped = [entry for entry in self._dropped if entry[0] not in names]
            self.scores |= self._scores_of(name for name, _ in self._dropped)

    def enter_all(self) -> None:
        """Make the whole pool the candidates, and ignore the text."""
        if self.is_calibrated:
            is_a_guess = self.match and not (self._skills_named or self.pool.share_a_required_skill)
            self._confidence = ONE // len(self.pool.names) if is_a_guess else ONE
        self.fits = None
        self._order, self.scores = self._compiled.pool_ranking(self._state.history)

    def bind(self, agent: str, by: Method, confidence: int) -> None:
        """Make a pinned agent, or the agent of a conversation, the only candidate."""
        self.enter([agent], others="conversation")
        self.bound_by, self._bound_agent, self._confidence = by, agent, confidence

    def add(self, names: Iterable[str]) -> None:
        self.scores, self._order = self.scores.copy(), self._order.copy()  # they may be cached
        for name in names:
            scores = self.scores[name] = self.score(name)
            insort(self._order, (-scores.composite, name))

    def reject(self, names: list[str], reason: Reason) -> None:
        already = {name for name, _ in self._dropped}
        self._dropped[:0] = [(n, reason) for n in names if n in self.scores and n not in already]

    def reject_all(self, reason: Reason) -> None:
        self.reject(list(self.in_order()), reason)

    def narrow_to(self, pick: str) -> str:
        """Keep the LLM's pick and the copies of its card, and return the best that is available."""
        copies = self.registry.copies[pick] if self.behavior.asks_when_unsure else [pick]
        kept = [name for name in copies if name in self.pool.members and self.llm_may_pick(name)]
        self._unbind_unless(pick)
        if not self._order:
            self.enter(kept)
        self._dropped = [entry for entry in self._dropped if entry[0] not in kept]
        present = {name for _, name in self._order}
        self.add(name for name in kept if name not in present)
        self.reject([name for name in self.in_order() if name not in kept], "tiebreak")
        available = (n for n in self.in_order() if n in kept and not self._state.outage(n))
        return next(available, pick)

    def follow(self, advice: Advice) -> None:
        """Replace the candidates by a strategy's, and note whether it refused or overruled."""
        before, (kept, pick) = self.best(), self._advised(advice)
        left_out = [(name, why) for name, why in self._dropped if name not in kept]
        self._dropped = [(name, "strategy") for _, name in self._order if name not in kept]
        self._dropped += left_out
        self.scores, self._order = self.scores | kept, rank(kept)
        self.has_followed_strategy = True
        self.is_refused = not kept and (advice.decided or before is not None)
        first = pick or self.best()
        self._is_overruled = first != before and (before not in kept or not self._is_tied())
        self._unbind_unless(first)
        if self.bound_by and first:
            self.scores, self._dropped = {first: kept[first]}, []
            self._order = rank(self.scores)

    def _advised(self, advice: Advice) -> tuple[dict[str, Scores], str | None]:
        """Return the strategy's candidates and its pick. Only its pin counts for a pinned task."""
        pick = advice.pick
        composites = {} if advice.decided and pick is None else dict(advice.ranking)
        if self.bound_by == "pinned":
            if pick not in (None, self._bound_agent):
                return {}, None
            composites = {n: c for n, c in composites.items() if n == self._bound_agent}
        kept = {name: replace(self.score(name), composite=c) for name, c in composites.items()}
        if pick and pick not in kept:
            kept[pick] = self.score(pick)
        return kept, pick

    def skip_unavailable(self) -> bool:
        """Drop candidates that are down or paused, and return whether any agent is.

        If all candidates are, they stay, and the task waits for the best.
        """
        if has_outage := bool(self._state.down or self._state.paused):
            self._drop_unless_all(self.outages())
        return has_outage

    def skip_unsuited(self, media_types: tuple[str, ...]) -> None:
        """Drop candidates whose cards do not take the task's files, if another's does.

        Frameworks' default cards say "text" whatever the agent takes, so a card alone is not enough
        to leave a task without an agent.
        """
        cards = {name: self.registry.agents[name].card for _, name in self._order}
        unsuited = [n for n, card in cards.items() if card and not _takes(card, media_types)]
        self._drop_unless_all(dict.fromkeys(unsuited, "input_mode"))

    def _drop_unless_all(self, reasons: dict[str, Reason]) -> None:
        order, scores = self._order, self.scores
        entries = sorted((-scores[name].composite, name) for name in reasons if name in scores)
        found = ((bisect_left(order, entry), entry) for entry in entries)
        places = [at for at, entry in found if order[at : at + 1] == [entry]]
        if 0 < len(places) < len(order):
            self._dropped += [(order[at][1], reasons[order[at][1]]) for at in places]
            self._order = order.copy()  # it may be the cached ranking of the pool
            for at in reversed(places):
                del self._order[at]

    def _unbind_unless(self, agent: str | None) -> None:
        if self.bound_by and agent != self._bound_agent:
            self.bound_by = self._confidence = None

    # Questions about the candidates

    def score(self, name: str) -> Scores:
        return self._scores_of([name])[name]

    def _scores_of(self, names: Iterable[str]) -> dict[str, Scores]:
        return self._compiled.scorer.scores(names, self.fits, self._state.history)

    @property
    def requires_skills(self) -> bool:
        """Whether skills are required. If so, every agent in the pool can do the task."""
        return bool(self._compiled.limits.skills)

    def outages(self) -> dict[str, Reason]:
        state = self._state
        return {name: why for name in (*state.down, *state.paused) if (why := state.outage(name))}

    def is_candidate(self, name: str | None) -> bool:
        return name in self.scores and all(name != out for out, _ in self._dropped)

    def llm_may_pick(self, name: str) -> bool:
        """False for an agent that cannot take the task's files, or that a strategy left out."""
        if self.has_followed_strategy and self._order:
            return self.is_candidate(name)
        return (name, "input_mode") not in self._dropped

    def in_order(self) -> Iterator[str]:
        """Yield the candidates, best first. A hash of the task's id breaks a tie at the top."""
        order = self._order
        tied = bisect_left(order, (order[0][0] + 1, "")) if order else 0
        first = pseudo_random(self.task_id) % tied if tied > 1 else 0
        for place in chain(range(first, tied), range(first), range(tied, len(order))):
            yield order[place][1]

    def best(self) -> str | None:
        if self._is_tied():
            return next(self.in_order())
        return self._order[0][1] if self._order else None

    def leaders(self, count: int) -> list[Scores]:
        scores = self.scores
        if self._is_tied():
            return [scores[name] for name in islice(self.in_order(), count)]
        return [scores[name] for _, name in self._order[:count]]

    def by_fit(self) -> Iterator[str]:
        """The whole pool, the best fits first."""
        fits = self.fits or {}
        return chain(fits, (name for name in self.pool.names if name not in fits))

    def distinct(self, names: Iterable[str], count: int) -> tuple[str, ...]:
        """The first few names that are not copies of one card."""
        firsts: dict[int, str] = {}
        for name in names:
            firsts.setdefault(id(self.registry.copies[name]), name)
            if len(firsts) == count:
                break
        return tuple(firsts.values())

    def explored(self, best: str) -> str | None:
        """For one task in N, pick an equal agent with a lower success rate, so it can recover."""
        one_in = self.rules.explore_one_in
        if len(self._order) < 2 or not one_in or self.has_followed_strategy:
            return None
        if (draw := pseudo_random(self.task_id, b"explore")) % one_in:
            return None
        winner = self.scores[best]
        equals = [
            name
            for _, name in self._order
            if (one := self.scores[name]).historical_performance < winner.historical_performance
            and (one.cost_fit, one.latency_fit) == (winner.cost_fit, winner.latency_fit)
            and one.capability_fit + self.rules.margin >= winner.capability_fit
        ]
        # Agents that share load get tasks anyway.
        if self.behavior.equal_agents_share_load:
            sharing = most_reliable(self._state, [best, *equals]) + self.registry.with_share
            equals = [
                name
                for name in equals
                if name not in sharing
                or (
                    name not in self.registry.with_share
                    and not are_equal(self.scores[name], winner)
                )
            ]
        return equals[draw // one_in % len(equals)] if equals else None

    def _is_tied(self) -> bool:
        order = self._order
        return len(order) > 1 and order[0][0] == order[1][0]

    # Confidence

    @property
    def rests_on_matcher(self) -> bool:
        """Whether the best candidate is the matcher's, with a probability to go by."""
        is_open = not self._is_overruled and (self._order or not self.has_followed_strategy)
        return self.match is not None and self.is_calibrated and bool(is_open)

    def is_unsure(self, best: str | None) -> bool:
        is_low = (self.confidence(best) if best else 0) < self.route.min_confidence
        return (is_low or bool(self.parts)) and self.rests_on_matcher

    def confidence(self, agent: str) -> int:
        if self._confidence is not None and (not self.bound_by or agent == self._bound_agent):
            return self._confidence
        if self.match is not None and self.is_calibrated:
            return min(self.probability(agent), self.highest_confidence)
        return self._uncalibrated_confidence(agent)

    def probability(self, agent: str) -> int:
        """Return the matcher's probability that the agent is right."""
        match = self.match or Match("", ())
        probability = probability_of(self.registry, match, agent)
        if self._compiled.limits.skills:
            return probability * ONE // max(1, sum(match.probabilities))
        return probability

    def _uncalibrated_confidence(self, agent: str) -> int:
        """Return the text's fit: half of it at a tie with another card, all at a clear lead."""
        fit = ONE if self.fits is None else self.fits.get(agent, 0)
        copies, clear = self.registry.copies, max(1, self.rules.clear_lead)
        own = self.scores.get(agent) or self.score(agent)
        for rival in self._listed(agent):
            if copies[rival.agent] is not copies[agent]:
                lead = min(clear, max(0, own.composite - rival.composite))
                return fit * (clear + lead) // (2 * clear)
        return fit

    # The outcome

    def choose(
        self,
        agent: str | None,
        method: Method,
        confidence: int | None = None,
        cause: str | None = None,
    ) -> Choice:
        if confidence is None:
            confidence = self.confidence(agent or "")
        fits, why = self.fits or {}, self._left_out_for
        if self._dropped:
            rejected, counts = list_rejections(self.pool, self.scores, self._dropped, fits, why)
        else:
            rejected, counts = self._compiled.rejections(self.scores, fits, why)
        listed, unsure = tuple(self._listed(agent)), confidence < self.route.min_confidence
        choice = Choice(agent, method, confidence, listed, rejected, counts, cause, unsure)
        if self.parts and (also := self.asked_for_besides(agent)):
            return replace(choice, also=also, unsure=True)
        return choice

    def asked_for_besides(self, agent: str | None) -> tuple[str, ...]:
        """Return the best agent for each of the text's requests that `agent` does not cover."""
        others = []
        for part in self.parts:
            able = share_fits(self.registry, Match("", (part.fit,)), self.pool.members)
            if able and agent not in able:
                others.append(min(able, key=lambda name: (-self.score(name).composite, name)))
        return tuple(dict.fromkeys(others))

    def choose_among_equals(self, best: str, method: Method, cause: str | None = None) -> Choice:
        """Choose `best` or an agent that is equal to it, so that they share their tasks."""
        equals = self._equals_of(best, same_card=method == "llm_tiebreaker")
        if len(equals) < 2:
            return self.choose(best, method, cause=cause)
        agent, rule = pick_among_equals(self._state, self.task_id, equals)
        return replace(self.choose(agent, method, self.confidence(best), cause), shared_by=rule)

    def _equals_of(self, best: str, same_card: bool) -> set[str]:
        """Return the candidates, `best` among them, that are equal to it and as available."""
        order, scores, registry, state = self._order, self.scores, self.registry, self._state
        if len(order) < 2 or self.bound_by or self.has_followed_strategy:
            return {best}
        if not self.behavior.equal_agents_share_load:
            return {best}
        if len(order) > 2 * _WEIGHED_FOR_LOAD:  # so that the cost does not grow with the pool
            order = order[:_WEIGHED_FOR_LOAD] + _drawn_from(order, self.task_id)
        own, equals = scores[best], {best}
        for _, name in order:
            if name != best and are_equal(scores[name], own):
                equals.add(name)
        for name in registry.with_share:
            if name in scores and are_equal(scores[name], own):
                equals.add(name)
        if same_card:
            equals.intersection_update((*registry.copies[best], *registry.with_share))
        if self._dropped:
            equals.difference_update(name for name, _ in self._dropped)
        if state.down or state.paused:
            outage = state.outage(best)
            equals = {name for name in equals if state.outage(name) == outage}
        return equals

    def choose_fallback(self, llm_failure: str | None = None) -> Choice:
        """Choose the route's fallback if the limits allow it, and otherwise nobody."""
        fallback = self.route.fallback
        if fallback and self._compiled.permits(fallback):
            self.enter([fallback])
            method: Method = "tiebreaker_failed" if llm_failure else "fallback"
            return self.choose(fallback, method, 0, llm_failure)
        method = "tiebreaker_failed" if llm_failure else "no_candidates"
        return self.choose(None, method, 0, llm_failure)

    def _listed(self, agent: str | None) -> list[Scores]:
        """The scores that a Decision shows, which always include the chosen agent's."""
        listed = self.leaders(self.rules.scores_listed)
        if listed and agent in self.scores and self.scores[agent] not in listed:
            listed[-1] = self.scores[agent]
        return listed
