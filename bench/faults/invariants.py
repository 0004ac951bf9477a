"""Compares what is stored with what the producers were promised and what the agents noted."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from msgspec import Struct

from bench.faults.agents import ROLES
from bench.faults.history import read_history
from bench.faults.reviewer import is_to_be_denied
from routebook.broker.bus import retry_forever
from routebook.broker.connection import open_bus
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas.subjects import full_id
from routebook.store.archive.baseline import ArchivedMeanwhile

NEVER_RAN = {"undeliverable", "unroutable", "invalid", "denied"}


class Run(Struct, frozen=True, gc=False):
    agent: str
    message_id: str
    task_id: str
    deed: str


@dataclass
class Findings:
    broken: defaultdict = field(default_factory=lambda: defaultdict(list))  # invariant: examples
    endings: Counter = field(default_factory=Counter)
    unknown: list = field(default_factory=list)  # each such Result, and whether the task ran
    decisions: int = 0
    archived: int = 0  # Results

    def require(self, holds, invariant, example):
        if not holds:
            self.broken[invariant].append(example)


def judge(accepted, results, decisions, runs):
    """`results` and `decisions` are those of a `History`."""
    found = Findings(decisions=len(decisions))
    results_of, decisions_of, runs_of = defaultdict(list), defaultdict(list), defaultdict(list)
    for messages, by_task in ((results, results_of), (decisions, decisions_of)):
        for message in messages:
            by_task[_name_of(message)].append(message)
    parents = {name: sent for name, sent in accepted.items() if "+" in sent.topic}
    accepted = accepted | {
        f"{name}/{number}": replace(sent, topic=topic)
        for name, sent in parents.items()
        for number, topic in enumerate(sent.topic.split("+"), 1)
    }
    for run in runs:
        runs_of[run.task_id].append(run)
    for task_id in {*results_of, *decisions_of, *runs_of} - accepted.keys():
        found.require(False, "only accepted tasks exist", task_id)
    for task_id, sent in accepted.items():
        found.require(len(results_of[task_id]) == 1, "one Result for each task", task_id)
        _judge_routing(found, task_id, sent, decisions_of[task_id], runs_of[task_id])
        _judge_review(found, task_id, results_of[task_id], decisions_of[task_id], runs_of[task_id])
        for result in results_of[task_id][:1]:
            if task_id in parents:
                children = (results_of[f"{task_id}/{number}"] for number in (1, 2))
                _judge_join(found, task_id, result, [one for each in children for one in each])
                continue
            _judge_ending(found, task_id, result, decisions_of[task_id], runs_of[task_id])
    return found


def _name_of(message):
    """The task's full id. A child is named by its parent's and its number, as its text is."""
    name = message.task_id
    if message.parent:
        name = f"{message.parent}/{name.split('-')[1]}"
    return full_id(message.producer, name)


def _judge_join(found, task_id, result, children):
    found.endings[f"split and {result.status}"] += 1
    listed = [(child.task_id, child.status) for child in result.children]
    is_whole = listed == [(child.task_id, child.status) for child in children]
    is_whole &= result.text == "\n\n".join(child.text for child in children if child.text)
    found.require(is_whole, "a parent joins its children's Results in order", task_id)


def _judge_routing(found, task_id, sent, decisions, runs):
    chosen = {decision.selected_agent for decision in decisions} - {None}
    reached = {run.agent for run in runs}
    once = len({run.message_id for run in runs}) == len(runs)
    once &= sum(run.deed == "ran" for run in runs) <= 1
    found.require(once, "no attempt runs twice", task_id)
    found.require(reached <= chosen, "a Decision names each agent that is called", task_id)
    for role in map(ROLES.get, chosen | reached):
        found.require(sent.domain in (None, role.domain), "trust domains hold", task_id)
        found.require(sent.topic == role.topic, "no task is misrouted", task_id)


def _judge_review(found, task_id, results, decisions, runs):
    reviewed = [each.selected_agent for each in decisions if each.method == "review"]
    holds = sum(bool(each.held) for each in decisions)
    expired = sum(bool(each.error and each.error.code == "not_reviewed") for each in results)
    found.require(len(reviewed) + expired == holds, "one review for each hold", task_id)
    as_chosen = all((agent is None) == is_to_be_denied(task_id) for agent in reviewed)
    found.require(as_chosen, "a reviewer's choice stands", task_id)
    guarded = {run.agent for run in runs if ROLES[run.agent].approval}
    found.require(guarded <= set(reviewed), "no task runs without its approval", task_id)


def _judge_ending(found, task_id, result, decisions, runs):
    status, ran_at = result.status, [run.agent for run in runs if run.deed == "ran"]
    found.endings[f"{status} ({result.error.code})" if status == "undeliverable" else status] += 1
    attempts = [decision.attempt for decision in decisions]
    expected = list(range(1, result.attempts + 1))
    found.require(attempts == expected, "one Decision for each attempt", task_id)
    if status in NEVER_RAN:
        found.require(not ran_at, '"never ran" is true', task_id)
    elif status == "completed":
        is_its_own = f"#{task_id}" in result.text.split() and ran_at == [result.agent]
        found.require(is_its_own, "an answer is the task's own", task_id)
    elif status == "unknown":
        found.unknown.append((result, bool(ran_at)))


def judge_resent(found, resent, arrivals):
    """`arrivals` has the kinds of the events with which the log took each id, in order."""
    for task_id in resent:
        first, *later = arrivals.get(task_id) or [None]
        is_refused = first == "Received" and set(later) == {"Duplicated"}
        found.require(is_refused, "an archived id never runs again", task_id)


def judge_examples(found, expected, sources):
    """`expected` has the number of examples that each source should have now."""
    stored = {each.source: each.examples for each in sources}
    for source, count in expected.items():
        invariant = "a learned example stays" if count else "a forgotten example is gone"
        found.require(stored.get(source, 0) == count, invariant, (source, stored.get(source)))


async def check(site, load):
    """Call it once no task is open."""
    async with open_bus(site.settings) as bus:

        async def audit():
            replayed = await replay(LiveLog(bus), check_content=False)  # `verify` does that
            while await bus.last_sequence(bus.names.decision_stream) < replayed.checked:
                await asyncio.sleep(0.1)  # they are published after the commit
            return replayed, await verify(LiveLog(bus)), await read_history(bus, load.resent)

        async with asyncio.timeout(120 + len(load.accepted) / 100):
            try:
                replayed, verified, history = await retry_forever(audit)
            except ArchivedMeanwhile:  # the leader has finished the last run's work
                replayed, verified, history = await retry_forever(audit)
    with site.journal.open() as journal:
        runs = [Run(*line.split()) for line in journal]
    ended = load.unconfirmed.keys() & map(_name_of, history.results)
    stored_anyway = {name: load.unconfirmed[name] for name in ended}
    found = judge(load.accepted | stored_anyway, history.results, history.decisions, runs)
    found.archived = history.archived
    judge_resent(found, load.resent, history.arrivals)
    found.require(verified.ok, "the log verifies", verified.problems[:3])
    whole = replayed.ok and replayed.matched == len(history.decisions)
    found.require(whole, "the log replays", replayed.summary)
    return found
