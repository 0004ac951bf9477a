"""Asks a route's custom strategy. Whatever happens, the outcome is Advice."""

import asyncio
from collections import defaultdict

import msgspec

from routebook.broker.bus import Bus, NoRespondersError
from routebook.broker.requests import call
from routebook.client.llm.prompt import clip
from routebook.routing.decide import NeedsAdvice
from routebook.routing.decisions import score_of
from routebook.routing.registry import Registry
from routebook.schemas.choices import UNKNOWN_NAME, Advice, Scores, Tokens
from routebook.schemas.errors import Refused, RoutebookError
from routebook.schemas.limits import MESSAGE_BYTES, STRATEGY_CANDIDATES, WORDS_CHARS
from routebook.schemas.messages import Task
from routebook.schemas.rules import ONE, Route, Tiebreaker
from routebook.schemas.strategy import Answer, Candidate, Locate, Question, ServerSubject

QUESTIONS_IN_FLIGHT = 64  # for each strategy


class Strategies:
    """Asks strategies. A burst of tasks queues here, where the wait is not part of the timeout."""

    def __init__(self, bus: Bus, in_flight: int = QUESTIONS_IN_FLIGHT) -> None:
        self._bus = bus
        self._slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(in_flight))
        self._answered_at = defaultdict[str, float](float)

    async def consult(
        self,
        needs: NeedsAdvice,
        task_id: str,
        task: Task,
        route: Route,
        registry: Registry,
        waited_s: float = 0,
    ) -> tuple[Advice, str]:
        """Return the advice, and the strategy's reasoning or the cause of its failure."""
        name, now = needs.strategy, asyncio.get_running_loop().time
        arrived = now() - waited_s
        async with self._slots[name]:
            silent_s = now() - max(arrived, self._answered_at[name])
            if silent_s * 1000 >= route.strategy_timeout_ms:
                return Advice(failure="timeout"), f"{name} is not answering the tasks ahead."
            advice, words = await _ask(self._bus, needs, task_id, task, route, registry)
            if advice.failure != "timeout":
                self._answered_at[name] = now()
            return advice, words


async def _ask(
    bus: Bus, needs: NeedsAdvice, task_id: str, task: Task, route: Route, registry: Registry
) -> tuple[Advice, str]:
    name, timeout_s = needs.strategy, route.strategy_timeout_ms / 1000
    question = _question(needs, msgspec.structs.replace(task, id=task_id), route, registry)
    try:
        async with asyncio.timeout(timeout_s):
            answer = await _send(bus, bus.names.strategy(name), question, timeout_s)
    except NoRespondersError:
        return Advice(failure="absent"), f"No strategy server has registered {name}."
    except TimeoutError:
        return Advice(failure="timeout"), f"{name} did not answer in {timeout_s:g} s."
    except Refused as error:
        return Advice(failure="error"), clip(f"{name}: {error}.", WORDS_CHARS)
    except RoutebookError as error:
        return Advice(failure="unreachable"), clip(f"{name}: {error}.", WORDS_CHARS)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        words = f"The reply of {name} is not an answer: {error}."
        return Advice(failure="bad_reply"), clip(words, WORDS_CHARS)
    return _advice(answer, needs, registry), clip(answer.reasoning, WORDS_CHARS)


async def _send(bus: Bus, subject: str, question: Question, timeout_s: float) -> Answer:
    body = msgspec.json.encode(question)
    if len(body) > MESSAGE_BYTES:
        subject = (await call(bus, subject, Locate(), ServerSubject, timeout_s)).subject
        if not bus.names.is_strategy(subject):
            raise Refused("its server named a subject that is not a strategy's")
    return await call(bus, subject, msgspec.Raw(body), Answer, timeout_s)


def _question(needs: NeedsAdvice, task: Task, route: Route, registry: Registry) -> Question:
    def candidate(scores: Scores, relevant: bool) -> Candidate:
        agent = registry.agents[scores.agent]
        card = agent.effective_card
        skills = [
            {"id": s.id, "name": s.name, "description": s.description, "tags": s.tags}
            for s in card.skills
        ]
        return Candidate(
            agent.name,
            agent.uri,
            {"name": card.name or agent.name, "description": card.description, "skills": skills},
            [skill.id for skill in agent.all_skills],
            list(agent.reasoning_modes),
            agent.cost_class,
            agent.latency_class,
            agent.trust_domain,
            relevant,
            agent.name not in needs.unavailable,
            score_of(scores),
            needs.confidences.get(agent.name, 0) / ONE,
        )

    return Question(
        task,
        route.name,
        list(dict.fromkeys([*route.required_skills, *(task.required_skills or ())])),
        list(dict.fromkeys([*route.preferred_skills, *(task.preferred_skills or ())])),
        route.trust_domain or task.trust_domain,
        {name: weight / ONE for name, weight in msgspec.structs.asdict(route.weights).items()},
        (route.tiebreaker or Tiebreaker()).threshold / ONE,
        route.tiebreaker.model if route.tiebreaker else None,
        route.strategy_timeout_ms,
        [
            candidate(scores, group is needs.relevant)
            for group in (needs.relevant, needs.others)
            for scores in group
            if scores.agent in registry.agents  # it may have been removed while the task waited
        ],
    )


def _advice(answer: Answer, needs: NeedsAdvice, registry: Registry) -> Advice:
    """Turn an answer into Advice, with only configured names and bounded numbers, for the log."""

    def name_of(uri: str) -> str:
        return registry.by_uri.get(uri) or (uri if uri in registry.agents else UNKNOWN_NAME)

    ranking: dict[str, int] = {}
    entries = answer.ranking[:STRATEGY_CANDIDATES]
    fractions = _fractions_in_order({composite for _, composite in entries})
    for ranked, composite in entries:
        ranking.setdefault(name_of(ranked), fractions[composite])
    uri, spent = answer.selected_uri, answer.tiebreaker_tokens
    pick = name_of(uri) if answer.decided and uri is not None else None
    return Advice(
        tuple(ranking.items()),
        answer.decided,
        pick,
        _fraction(answer.confidence),
        tokens=Tokens.of(spent.get("input"), spent.get("output")) if spent else None,
        insists=pick in needs.unavailable,
    )


def _fractions_in_order(values: set[float]) -> dict[float, int]:
    """Round the values, and keep them apart where rounding would make a tie."""
    fractions, above = {}, ONE + 1
    for lower_ones, value in reversed(list(enumerate(sorted(values)))):
        fractions[value] = above = max(lower_ones, min(_fraction(value), above - 1))
    return fractions


def _fraction(value: float) -> int:
    return round(min(1.0, max(0.0, value)) * ONE)
