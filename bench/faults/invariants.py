"""Holds the streams against what the producer was promised and what the agents noted."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bench.faults.agents import ROLES
from bench.faults.reviewer import is_to_be_denied
from routebook.broker.bus import retry_forever
from routebook.broker.connection import open_bus
from routebook.broker.consumer import scan
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas.subjects import full_id

NEVER_RAN = {"undeliverable", "unroutable", "invalid", "denied"}


class Run(NamedTuple):
    agent: str
    message_id: str
    task_id: str
    deed: str


@dataclass
class Findings:
    broken: defaultdict = field(default_factory=lambda: defaultdict(list))  # invariant: examples
    endings: Counter = field(default_factory=Counter)
    unknown: Counter = field(default_factory=Counter)  # by cause, and whether the agent had it
    decisions: int = 0

    def require(self, holds, invariant, example):
        if not holds:
            self.broken[invariant].append(example)


def judge(accepted, results, decisions, runs):
    """`results` and `decisions` are the stored messages, decoded."""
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
        _judge_review(found, task_id, decisions_of[task_id], runs_of[task_id])
        for result in results_of[task_id][:1]:
            if task_id in parents:
                children = (results_of[f"{task_id}/{number}"] for number in (1, 2))
                _judge_join(found, task_id, result, [one for each in children for one in each])
                continue
            _judge_ending(found, task_id, result, decisions_of[task_id], runs_of[task_id])
    return found


def _name_of(message):
    """The task's full id. A child is named by its parent's and its number, as its text is."""
    name = message["task_id"]
    if parent := message.get("parent"):
        name = f"{parent}/{name.split('-')[1]}"
    return full_id(message.get("producer"), name)


def _judge_join(found, task_id, result, children):
    found.endings[f"split and {result['status']}"] += 1
    listed = [(child["task_id"], child["status"]) for child in result["children"]]
    is_whole = listed == [(child["task_id"], child["status"]) for child in children]
    is_whole &= result["text"] == "\n\n".join(child["text"] for child in children if child["text"])
    found.require(is_whole, "a parent joins its children's Results in order", task_id)


def _judge_routing(found, task_id, sent, decisions, runs):
    chosen = {decision["selected_agent"] for decision in decisions} - {None}
    reached = {run.agent for run in runs}
    once = len({run.message_id for run in runs}) == len(runs)
    once &= sum(run.deed == "ran" for run in runs) <= 1
    found.require(once, "no attempt runs twice", task_id)
    found.require(reached <= chosen, "a Decision names each agent that is called", task_id)
    for role in map(ROLES.get, chosen | reached):
        found.require(sent.domain in (None, role.domain), "trust domains hold", task_id)
        found.require(sent.topic == role.topic, "no task is misrouted", task_id)


def _judge_review(found, task_id, decisions, runs):
    reviewed = [each["selected_agent"] for each in decisions if each.get("method") == "review"]
    holds = sum(bool(each.get("held")) for each in decisions)
    found.require(len(reviewed) == holds, "one review for each hold", task_id)
    as_chosen = all((agent is None) == is_to_be_denied(task_id) for agent in reviewed)
    found.require(as_chosen, "a reviewer's choice stands", task_id)
    guarded = {run.agent for run in runs if ROLES[run.agent].approval}
    found.require(guarded <= set(reviewed), "no task runs without its approval", task_id)


def _judge_ending(found, task_id, result, decisions, runs):
    status, ran_at = result["status"], [run.agent for run in runs if run.deed == "ran"]
    found.endings[status] += 1
    attempts = [decision["attempt"] for decision in decisions]
    expected = list(range(1, result["attempts"] + 1))
    found.require(attempts == expected, "one Decision for each attempt", task_id)
    if status in NEVER_RAN:
        found.require(not ran_at, '"never ran" is true', task_id)
    elif status == "completed":
        is_its_own = f"#{task_id}" in result["text"].split() and ran_at == [result["agent"]]
        found.require(is_its_own, "an answer is the task's own", task_id)
    elif status == "unknown":
        found.unknown[f"{result['error']['code']}, {'ran' if ran_at else 'never ran'}"] += 1


async def check(site, load):
    """Call it once no task is open."""
    async with open_bus(site.settings) as bus:

        async def stored(stream):
            async with aclosing(scan(bus, stream)) as pages:
                return [json.loads(message.data) async for page in pages for message in page]

        async def audit():
            replayed = await replay(LiveLog(bus))
            while await bus.last_sequence(bus.names.decision_stream) < replayed.checked:
                await asyncio.sleep(0.1)  # they are published after the commit
            results = await stored(bus.names.result_stream)
            decisions = await stored(bus.names.decision_stream)
            return replayed, await verify(LiveLog(bus)), results, decisions

        async with asyncio.timeout(60 + len(load.accepted) / 100):
            replayed, verified, results, decisions = await retry_forever(audit)
    runs = [Run(*line.split()) for line in site.journal.read_text().splitlines()]
    ended = set(map(_name_of, results))
    stored_anyway = {name: sent for name, sent in load.unconfirmed.items() if name in ended}
    found = judge(load.accepted | stored_anyway, results, decisions, runs)
    found.require(verified.ok, "the log verifies", verified.problems[:3])
    whole = replayed.ok and replayed.matched == len(decisions)
    found.require(whole, "the log replays", replayed.summary)
    return found
