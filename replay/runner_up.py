"""What would have had to differ for the runner-up to win. `decide` confirms each claim."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import replace

from routebook.replay.wording import fraction, listing
from routebook.routing.decide import Needs, decide
from routebook.routing.discover import Limits, share_fits
from routebook.routing.history import History, SuccessRate
from routebook.routing.state import OpenTask, State
from routebook.schemas.agents import Grade
from routebook.schemas.choices import UNKNOWN_NAME, Choice, Fit, Match, Observations, Reason
from routebook.schemas.events import Decided
from routebook.schemas.rules import ONE, Weights

_MAX_WEIGHT = 100 * ONE
_STEP = ONE // 1000

Outcome = Choice | Needs


class RunnerUp(Struct, frozen=True):
    agent: str
    barred: str | None  # what kept it from being scored at all
    would_have_won: list[str]  # changes, each of which would have been enough

    @property
    def heading(self) -> str:
        if self.barred:
            return f"{self.agent} was not scored. It would first have needed {self.barred}."
        if not self.would_have_won:
            return (
                f"No single change of fit, class, success rate or weight would have sent it "
                f"to {self.agent}."
            )
        return f"{self.agent} would have won if any one of these had held:"


def runner_up(state: State, event: Decided) -> RunnerUp | None:
    """Return the next best agent and what it lacked. `state` is the one before the event."""
    task, choice = state.tasks[event.task], event.choice
    others = [scores.agent for scores in choice.scores if scores.agent != choice.agent]
    reasons = dict(choice.rejected)
    # An agent that was down or paused may have had the best score of all.
    absent = [name for name, why in choice.rejected if why in ("down", "paused")]
    name = next(iter([*others, *absent, *reasons]), None)
    if name is None or task.request.pin is not None or event.observed.review:
        return None
    if barred := _missing_requirement(state, task, name, reasons.get(name)):
        return RunnerUp(name, barred, [])
    return RunnerUp(name, None, list(_Trials(state, event, name).claims()))


def _missing_requirement(
    state: State, task: OpenTask, name: str, reason: Reason | None
) -> str | None:
    registry = state.registry
    limits = Limits(registry.routes[task.request.route], task.request, task.declined)
    match reason:
        case "missing_skill":
            lacking = sorted(limits.skills - registry.labels[name])
            return f"the skill{'s' * (len(lacking) > 1)} {listing(map(shown_name, lacking))}"
        case "trust_domain":
            return (
                f"the trust domain {listing(sorted(shown_name(d or '') for d in limits.domains))}"
            )
        case "no_card":
            return "its card to be read"
        case "input_mode":
            return "a card that lists the media type of the task's files"
        case "declined":
            return "not to have declined the task"
        case _:
            return None


def shown_name(name: str) -> str:
    return "(a name that is not configured)" if name == UNKNOWN_NAME else name


def _steps_above(score: int, stop: int) -> range:
    return range(score // _STEP * _STEP + _STEP, stop, _STEP)


class _Trials:
    """Decides again with one thing changed at a time, to find what makes `rival` win."""

    def __init__(self, state: State, event: Decided, rival: str) -> None:
        self._state, self._event, self._rival = state, event, rival
        self._task = state.tasks[event.task]
        self._winner = event.choice.agent
        # An LLM's answer about one set of scores says nothing of another.
        self._observed = replace(event.observed, verdict=None)

    def claims(self) -> Iterator[str]:
        yield from self._circumstances()
        if self._event.observed.advice and not self._event.observed.advice.failure:
            return  # after any other change, the strategy might have answered differently
        yield from self._fit()
        for name in filter(None, (self._rival, self._winner)):
            yield from self._classes(name)
        if any(scores.agent == self._rival for scores in self._event.choice.scores):
            yield from self._success_rate()
            yield from self._weights()

    def _circumstances(self) -> Iterator[str]:
        state, rival, observed = self._state, self._rival, self._event.observed
        if (verdict := observed.verdict) and rival in verdict.among:
            picked = replace(observed, verdict=replace(verdict, pick=rival, failure=None))
            if self._wins(self._decide(observed=picked)):
                yield "the LLM had picked it"
        if advice := observed.advice:
            advised = replace(advice, decided=True, pick=rival, failure=None)
            if self._wins(self._decide(observed=replace(observed, advice=advised))):
                yield "the strategy had picked it"
        if outage := state.outage(rival):
            down, paused = (
                {n: t for n, t in m.items() if n != rival} for m in (state.down, state.paused)
            )
            if self._wins(self._decide(down=down, paused=paused)):
                yield f"it had not been {outage}"
        if self._task.request.conversation and self._wins(self._decide(conversations={})):
            yield "the task had not been a turn of a conversation"
        if self._event.choice.shared_by == "load":
            load = state.load | {self._winner or "": state.load.get(self._winner or "", 0) + 10**7}
            if self._wins(self._decide(load=load)):
                yield f"it had been less busy than {self._winner}"
        if self._event.choice.method == "explore":
            settings = state.registry.settings
            settings = replace(settings, rules=replace(settings.rules, explore_one_in=0))
            if self._wins(self._decide(registry=replace(state.registry, settings=settings))):
                yield "the task had not been picked at random for exploring"

    def _fit(self) -> Iterator[str]:
        rival, match = self._rival, self._observed.match
        if match is None:
            return
        was = share_fits(self._state.registry, match, frozenset([rival])).get(rival, 0)

        def trial(value: int) -> Outcome:
            fits = sorted((Fit(rival, "", value), *match.fits), key=lambda fit: -fit.value)
            return self._decide(observed=replace(self._observed, match=Match("", tuple(fits))))

        if (least := self._least(_steps_above(was, ONE + 1), trial)) is not None:
            before = f"it was {fraction(was):.3f}" if was else "it was not among the best fits"
            yield f"its text fit had been {fraction(least):.3f} or more ({before})"

    def _classes(self, name: str) -> Iterator[str]:
        registry, grades = self._state.registry, get_args(Grade)
        agent = registry.agents[name]
        for field in ("cost_class", "latency_class"):
            was = getattr(agent, field)
            place = grades.index(was)
            for grade in grades[:place][::-1] if name == self._rival else grades[place + 1 :]:
                agents = registry.agents | {name: replace(agent, **{field: grade})}
                if self._wins(self._decide(registry=replace(registry, agents=agents))):
                    whose = "its" if name == self._rival else f"{name}'s"
                    yield f"{whose} {field} had been {grade} (it was {was})"
                    break

    def _success_rate(self) -> Iterator[str]:
        history = self._state.history
        was = history.rate(self._rival)

        def trial(rate: int) -> Outcome:
            return self._decide(
                history=History(history.records | {self._rival: SuccessRate(rate=rate)})
            )

        if (least := self._least(_steps_above(was, ONE), trial)) is not None:
            yield (
                f"its historical_performance had been {fraction(least):.3f} or more "
                f"(it was {fraction(was):.3f})"
            )

    def _weights(self) -> Iterator[str]:
        registry = self._state.registry
        route = registry.routes[self._task.request.route]
        scores = {scores.agent: scores for scores in self._event.choice.scores}
        for field in Weights.__struct_fields__:
            if getattr(scores[self._rival], field) <= getattr(scores[self._winner or ""], field):
                continue

            def trial(weight: int, field: str = field) -> Outcome:
                weighted = replace(route, weights=replace(route.weights, **{field: weight}))
                routes = registry.routes | {route.name: weighted}
                return self._decide(registry=replace(registry, routes=routes))

            was, step = getattr(route.weights, field), ONE // 10
            if least := self._least(range(was + step, _MAX_WEIGHT, step), trial):
                yield (
                    f"the route had weighted {field} {fraction(least):g} (it was {fraction(was):g})"
                )

    def _least(self, values: Sequence[int], trial: Callable[[int], Outcome]) -> int | None:
        if not values or not self._wins(trial(values[-1])):
            return None
        least = values[bisect_left(values, True, key=lambda value: self._wins(trial(value)))]
        return least if self._wins(trial(least)) else None

    def _decide(self, observed: Observations | None = None, **changes: Any) -> Outcome:
        state, task = replace(self._state, **changes), self._task
        return decide(
            state, self._event.task, task.request, observed or self._observed, task.declined
        )

    def _wins(self, outcome: Outcome) -> bool:
        """Whether the rival is chosen. A tie for the LLM or an exploring pick does not count."""
        return (
            isinstance(outcome, Choice)
            and outcome.agent == self._rival
            and outcome.method != "explore"
        )
