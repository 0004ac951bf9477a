"""What holds for every registry, request and observation, however wrong the advisers are."""

import os
import random
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from msgspec.structs import replace

from routebook.routing.decide import NeedsMatch, NeedsVerdict, decide
from routebook.routing.decisions import reasoning_of
from routebook.routing.state import Conversation, decode_state, encode_state
from routebook.schemas.choices import (
    Advice,
    Choice,
    Fit,
    Match,
    Observations,
    Request,
    Review,
    Verdict,
)
from routebook.schemas.messages import HoldReason, Method
from routebook.schemas.rules import ONE, Rules, Tiebreaker, Weights
from tests.routing.worlds import agent, choose, record, world

CASES = 5000
SKILLS = ("w", "x", "y", "z")
GRADES = ("low", "medium", "medium", "medium", "high")


class Case:
    """A seeded world and task, with advisers that say anything at all."""

    def __init__(self, seed):
        self.dice, self.task = random.Random(seed), f"task-{seed}"
        dice, maybe, some = self.dice, self.maybe, self.some
        self.names = names = [f"a{n}" for n in range(dice.choice((1, 2, 3, 5, 8, 30)))]
        self.state = state = world(
            *map(self.agent, names),
            rules=Rules(explore_one_in=2, sample_one_in=3),
            required_skills=some(SKILLS, 0.05),
            trust_domain=maybe(("in", "out"), 0.3),
            weights=maybe([Weights(*dice.choices((0, 5000, ONE, 30_000), k=5))]) or Weights(),
            tiebreaker=maybe([Tiebreaker()]),
            strategy=maybe(["s"]),
            on_no_match=maybe(["llm"]) or "unroutable",
            fallback=maybe(names),
            on_unsure=maybe(("best", "llm", "review", "fallback", "unroutable")),
            on_strategy_failure=maybe(["builtin", "review"]) or "wait",
        )
        for name in names:
            record(state, name, *dice.choices((True, False), k=dice.randrange(4)))
        state.down = dict.fromkeys(some(names, 0.1), 1)
        state.paused = dict.fromkeys(some(names, 0.1), 1)
        state.conversations["c"] = Conversation(agent=maybe(names, 0.9), question=maybe(["q"]))
        self.declined = some(names, 0.1)
        self.request = Request(
            required_skills=some(SKILLS, 0.05),
            preferred_skills=some(SKILLS, 0.1),
            trust_domain=maybe(("in", "in", "out", "?"), 0.2),
            modes=some(("react", "plan"), 0.2),
            pin=maybe([*names, "?"], 0.1),
            has_text=dice.random() < 0.9,
            conversation=maybe(["c"], 0.2),
        )
        self.observed = Observations()
        while not isinstance(answer := self.decided(state), Choice):
            self.observed = replace(self.observed, **self.observe(answer))
        self.choice = answer

    def maybe(self, options, chance=0.4):
        return self.dice.choice(options) if self.dice.random() < chance else None

    def some(self, options, chance):
        return tuple(option for option in options if self.dice.random() < chance)

    def agent(self, name):
        dice = self.dice
        unread = {"card": None} if dice.random() < 0.1 else {}
        copy = dice.random() < 0.2
        return agent(
            name,
            *(("x",) if copy else self.some(SKILLS, 0.5)),
            title="Copy" if copy else name,
            cost_class=dice.choice(GRADES),
            latency_class=dice.choice(GRADES),
            trust_domain=dice.choice(("in", "in", "out", None)),
            reasoning_modes=self.some(("react", "plan"), 0.5),
            approval=dice.random() < 0.1,
            **unread,
        )

    def observe(self, want):
        dice, anyone = self.dice, [*self.names, "?"]
        if isinstance(want, NeedsMatch):
            values = sorted(dice.choices((500, 3000, 8900, 9000), k=dice.randrange(4)))[::-1]
            fits = (Fit(dice.choice(anyone), dice.choice((*SKILLS, "")), v) for v in values)
            shares = (dice.choice((9000, 5000)), 500, 500)[: len(values)]
            return {"match": Match("test", tuple(fits), self.maybe([shares], 0.8) or ())}
        if failure := self.maybe(["timeout"], 0.15):
            if isinstance(want, NeedsVerdict):
                return {"verdict": Verdict(want.among, failure=failure)}
            return {"advice": Advice(failure=failure)}
        if isinstance(want, NeedsVerdict):
            among = want.among + self.some(self.names, 0.1)
            among = tuple(dict.fromkeys(among))
            return {"verdict": Verdict(among, self.maybe([*among, *among, "?"], 0.9))}
        offered = [marks.agent for marks in want.relevant + want.others]
        named = anyone if dice.random() < 0.3 else offered
        ranking = tuple((name, dice.choice((0, 5000, ONE))) for name in self.some(named, 0.6))
        decided = dice.random() < 0.5
        pick = self.maybe(named, 0.8 * decided)
        return {"advice": Advice(ranking, decided, pick, 5000, insists=pick in want.unavailable)}

    def decided(self, state):
        return decide(state, self.task, self.request, self.observed, self.declined)


@pytest.fixture(scope="module")
def cases():
    return [Case(seed) for seed in range(CASES)]


def digest(cases):
    return sha256(msgspec.json.encode([case.choice for case in cases])).hexdigest()


def test_the_cases_reach_every_method(cases):
    assert {case.choice.method for case in cases} == set(get_args(Method)) - {"review", "split"}
    assert {case.choice.held for case in cases} == {None, *get_args(HoldReason)}


def test_no_path_lifts_a_limit(cases):
    for case in (case for case in cases if case.choice.agent):
        registry, request = case.state.registry, case.request
        route = registry.routes["default"]
        for marks in case.choice.scores:
            scored = registry.agents[marks.agent]
            assert {route.trust_domain, request.trust_domain} <= {None, scored.trust_domain}
            skills = {skill.id for skill in scored.all_skills}
            assert skills.issuperset(route.required_skills + request.required_skills)
            assert scored.name not in case.declined
            assert request.pin in (None, scored.name)
        assert case.choice.agent in [marks.agent for marks in case.choice.scores], case.task


def test_no_path_gets_round_review(cases):
    for case in (case for case in cases if case.choice.agent):
        choice, registry = case.choice, case.state.registry
        route, advice = registry.routes["default"], case.observed.advice
        is_due = (
            registry.agents[choice.agent].approval
            or (route.on_unsure == "review" and choice.confidence < route.min_confidence)
            or (route.on_strategy_failure == "review" and choice.method == "strategy_failed")
        )
        assert bool(choice.held) == is_due, case.task
        if advice and advice.failure and route.on_strategy_failure == "review":
            assert choice.held == "strategy_failed", case.task


def test_no_reviewer_lifts_a_limit(cases):
    outcomes = set()
    for case in (case for case in cases if case.choice.held):
        request, route = case.request, case.state.registry.routes["default"]
        required = {*route.required_skills, *request.required_skills}
        for name, named in case.state.registry.agents.items():
            observed = Observations(review=Review(name))
            choice = decide(case.state, case.task, request, observed, case.declined)
            is_allowed = (
                {route.trust_domain, request.trust_domain} <= {None, named.trust_domain}
                and {s.id for s in named.all_skills} >= required
                and name not in case.declined
                and request.pin in (None, name)
            )
            assert (choice.agent, choice.held) == (name if is_allowed else None, None), case.task
            outcomes.add(choice.method)
    assert outcomes == {"review", "no_candidates"}


def test_no_path_gets_round_a_strategy(cases):
    for case in cases:
        route, advice = case.state.registry.routes["default"], case.observed.advice
        if not (route.strategy and case.choice.agent) or case.choice.agent == route.fallback:
            continue
        assert advice, case.task
        if case.choice.method == "strategy_failed":
            assert route.on_strategy_failure == "builtin" or case.choice.held
        elif advice.decided or advice.ranking:
            allowed = [advice.pick] if advice.decided else dict(advice.ranking)
            assert case.choice.agent in allowed, case.task


def test_every_agent_is_accounted_for_once(cases):
    for case in (case for case in cases if len(case.names) <= 10):
        choice = case.choice
        listed = [name for name, _ in choice.rejected]
        counts = dict(choice.rejected_counts)
        assert len(set(listed)) == len(listed) and choice.agent not in listed, case.task
        assert len(listed) == sum(counts.values()) - counts.get("not_pinned", 0), case.task
        in_the_running = {marks.agent for marks in choice.scores}.difference(listed)
        assert len(in_the_running) + sum(counts.values()) == len(case.names), case.task


def test_numbers_are_in_range_and_best_first_and_each_choice_has_words(cases):
    for choice in (case.choice for case in cases):
        numbers = [n for marks in choice.scores for n in msgspec.structs.astuple(marks)[1:]]
        assert all(type(n) is int and 0 <= n <= ONE for n in (choice.confidence, *numbers))
        composites = [marks.composite for marks in choice.scores]
        assert composites == sorted(composites, reverse=True)
        assert (choice.agent or "No agent") in reasoning_of(choice)


def test_a_snapshot_in_any_order_gives_the_same_choice(cases):
    for case in cases:
        state = decode_state(encode_state(case.state))
        agents = list(state.registry.agents.items())
        case.dice.shuffle(agents)
        state.registry = replace(state.registry, agents=dict(agents))
        state.down = dict(reversed(state.down.items()))
        assert case.decided(state) == case.decided(case.state) == case.choice, case.task


def test_another_process_with_another_hash_seed_gives_the_same_choices(cases):
    code = f"from {__name__} import *; print(digest(map(Case, range(1000))))"
    for seed in ("1", "2"):
        printed = subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        )
        assert printed.strip() == digest(cases[:1000])


def test_mended_standings_equal_fresh_ones():
    dice, names = random.Random(0), [f"a{n}" for n in range(40)]
    agents = (agent(name, "x", cost_class=dice.choice(GRADES)) for name in names)
    state = world(*agents, required_skills=("x",), rules=Rules(scores_listed=40))
    for step in range(150):
        for _ in range(30_000 if step == 100 else dice.randrange(6)):  # once, past the journal
            record(state, dice.choice(names), dice.random() < 0.7)
        if step % 10 == 0:
            state.history.forget(dice.choice(names))
        fresh = decode_state(encode_state(state))
        assert choose(state, {}, task=f"t{step}") == choose(fresh, {}, task=f"t{step}")
