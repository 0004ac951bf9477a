import re
from pathlib import Path

from msgspec.structs import replace

from routebook.broker.connection import NatsSettings
from routebook.client.asynchronous import open_client
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.choices import Choice, Observations, Request, Tokens, Verdict
from routebook.services.system import open_system
from routebook.services.web.metrics_projection import MetricsProjection
from tests.services.web.gateway.calling import REFUND, http_service
from tests.support.waiting import eventually


async def having(web, name, value):
    async def there():
        return (metrics := await web.metrics()).get(name) == value and metrics

    return await eventually(there)


async def test_counts_and_backlog(book, nats_url, namespace):
    await book.ask(REFUND, id="before")
    async with http_service(nats_url, namespace) as web:
        before = await having(web, "open_tasks", 0)
        assert before["tasks_total default"] == 0
        await book.ask(REFUND, id="before")
        for text in (REFUND, REFUND, "zebra xylophone"):
            await book.ask(text)
        for number in range(5):
            await book.ask(REFUND, route=f"made-up-{number}")
        await book.pause("billing")
        await book.publish(REFUND)
        await having(web, "decisions_total structured", 3)
        metrics = await having(web, "open_tasks", 1)
    expected = {
        "tasks_total default": 4,
        "tasks_total ": 5,
        "duplicates_total": 1,
        "decisions_total no_candidates": 1,
        "results_total unroutable": 1,
        "results_total invalid": 5,
        "results_total completed": before["results_total completed"] + 2,
        "routing_seconds_count": 4,
        "wait_seconds_bucket +Inf": 2,
        "agent_queued_tasks billing": 1,
        "agent_paused billing": 1,
        "agent_up billing": 1,
        "dispatchers": 1,
        "leader_up": 1,
        "failovers_total": 0,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["oldest_task_seconds"] > 0
    assert not any("made-up" in name for name in metrics)


async def test_the_backlog_shows_without_a_leader_and_a_failover_counts(
    nats_url, namespace, tmp_path
):
    settings = NatsSettings(nats_url, namespace)
    async with http_service(nats_url, namespace) as web, open_client(settings) as book:
        async with open_system(settings, tmp_path) as system:
            await system.ready()
        await book.publish(REFUND)
        metrics = await web.metrics()
        assert (metrics["leader_up"], metrics["unread_tasks"]) == (0, 1)
        assert 0 <= metrics["oldest_task_seconds"] < 120 and metrics["failovers_total"] == 0
        async with open_system(settings, tmp_path):
            assert (await having(web, "unread_tasks", 0))["failovers_total"] == 1


def test_tokens_and_latencies():
    state, tally = State(), MetricsProjection()
    verdict = Verdict(("a", "b"), "a", tokens=Tokens(120, 8))
    choice = Choice("a", "llm_tiebreaker", 0)
    dispatched = events.Dispatched(1_300, "t", "d", 1)
    for event in (
        events.Received(1_000, "t", 1, "", Request()),
        events.Decided(1_010, "t", 1, 1, 0, "default", choice, Observations(verdict=verdict)),
        dispatched,
        events.Returned(1_400, "t", "stopping"),
        replace(dispatched, at=1_500, ticket=2),
        events.Finished(3_000, "t", 1, "", "completed"),
    ):
        tally.count(state, event)
        fold(state, event)
    seen = {
        (sample.name.removeprefix("routebook_"), *sample.labels.values()): sample.value
        for metric in tally.metrics(state)
        for sample in metric.samples
    }
    assert seen["llm_tokens_total", "tiebreaker", "input"] == 120
    assert seen["llm_tokens_total", "tiebreaker", "output"] == 8
    assert [seen["routing_seconds_bucket", bound] for bound in ("0.005", "0.01")] == [0, 1]
    assert (seen["wait_seconds_sum",], seen["task_seconds_sum",]) == (0.3, 2)


async def test_the_manual_names_exactly_the_metrics_that_exist(web):
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    served = re.findall(r"^# TYPE (\w+)", (await web.get("/metrics")).text, re.MULTILINE)
    assert set(served) == set(re.findall(r"routebook_\w+", manual))
