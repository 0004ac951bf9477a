"""Fits the matcher's ranker, and writes routebook/matching/ranker.json.

    uv run python -m bench.train_ranker SETS --cache FOLDER [--without SET...]

SETS is laid out as for `bench.routing`. Each round draws a registry from one set: some of its
agents, perhaps merged into broader ones, with none, some or all of their skills and examples. Some
of its tasks are for no agent in it.
Tasks come from `history.jsonl` or, where a set has none, from the even rows of `dev.jsonl`.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from bench.routing_sets import read_agents, read_rows, remember_vectors
from routebook import matching
from routebook.matching.evidence import Index
from routebook.matching.examples import Example
from routebook.matching.models import Models, load_models
from routebook.matching.ranking import Candidates, shortlist
from routebook.matching.text import gist_of, words_of
from routebook.matching.topics import Topics
from routebook.matching.words import WordIndex
from routebook.schemas.rules import Matching

ROUNDS = {
    "toole": 220,
    "clinc150": 110,
    "hwu64": 70,
    "banking77": 130,
    "sgd": 30,
    "xsid": 30,
    "parakqc": 20,
}
NOT_ENGLISH = {"xsid", "parakqc"}
TASKS = 60  # in a round
UNREGISTERED, OFF_TOPIC = 0.12, 0.05  # shares of them
RELATED = 0.5  # the share of registries whose agents are alike, as those of one company are
MERGED = 0.5  # of those from the sets with many agents
HIDDEN, DECAY = 20, 4e-5


def training_rows(folder):
    if rows := read_rows(folder / "history.jsonl"):
        return rows
    rows = read_rows(folder / "dev.jsonl")
    if "conversation" in rows[0]:  # only the turns that ask for something new
        pairs = zip([{"agent": None}, *rows], rows, strict=False)
        return [row for before, row in pairs if before["agent"] != row["agent"]]
    return rows[::2]


def merge_agents(agents, vectors, rows, chance):
    """Give each agent's skills and rows to the nearest of some, so that cards differ in breadth."""
    heads = chance.sample(range(len(agents)), len(agents) // chance.choice([2, 2, 3, 6]))
    owners = [agents[heads[at]].name for at in (vectors @ vectors[heads].T).argmax(1)]
    owner_of = {agent.name: owner for agent, owner in zip(agents, owners, strict=True)}

    def widened(head):
        own = [one for one in agents if owner_of[one.name] == head.name]
        skills = tuple(skill for one in own for skill in one.card.skills)
        return replace(head, card=replace(head.card, skills=skills))

    rows = [row | {"agent": owner_of.get(row["agent"])} for row in rows]
    return [widened(agents[at]) for at in heads], vectors[heads], rows


def draw_registry(agents, vectors, rows, chance):
    """Return some of the agents, their examples, and the rows that are not examples."""
    if len(agents) > 50 and chance.random() < MERGED:
        agents, vectors, rows = merge_agents(agents, vectors, rows, chance)
    size = min(len(agents), chance.choice([1, 2, 2, 3, 5, 10, 10, 20, 20, 50, 200, 200]))
    if size > 2 and chance.random() < RELATED:
        nearest = (vectors @ chance.choice(vectors)).argsort()[::-1]
        agents = [agents[at] for at in nearest[: 2 * size]]
        names = {None, *(agent.name for agent in agents)}
        rows = [row for row in rows if row["agent"] in names]
    agents = chance.sample(agents, size)
    per_skill = chance.choice([0, 0, 0, 1, 3, 10, 10])
    # Cards without examples often leave duties out too, and some more than others.
    vague = [[3], [0, 1, 3, 5], [0, 3, 99]] if per_skill < 3 else [[99]] * 4
    skills = chance.choice([[3], [99], [99], [99], *vague])
    uneven = chance.random() < 0.3
    bare = {agent.name for agent in agents if uneven and chance.random() < 0.5}

    def thinned(agent):
        kept = 0 if agent.name in bare else per_skill
        own = chance.sample(agent.card.skills, min(chance.choice(skills), len(agent.card.skills)))
        own = tuple(replace(skill, examples=skill.examples[:kept]) for skill in own)
        return replace(agent, card=replace(agent.card, skills=own))

    rows = chance.sample(rows, len(rows))
    count = min(size * chance.choice([0, 0, 0, 0, 0, 2, 10, 30, 100, 300]), 4_000)
    share = chance.choice([1, 1, 0.5, 0.5, 0.2]) if count and not uneven else 1
    taught = {agent.name for agent in agents if chance.random() < share} - bare
    history = [row for row in rows[: len(rows) * 2 // 3] if row["agent"] in taught][:count]
    examples = [Example(row["text"], row["agent"]) for row in history]
    return list(map(thinned, agents)), examples, rows[len(rows) * 2 // 3 :] if count else rows


def draw_tasks(agents, rows, other_rows, chance):
    names = {agent.name for agent in agents}
    inside = [row for row in rows if row["agent"] in names][:TASKS]
    outside = [row for row in rows if row["agent"] not in names]
    outside = outside[: round(len(inside) * UNREGISTERED)]
    outside += chance.sample(other_rows, round(len(inside) * OFF_TOPIC))
    return [(row["text"], row["agent"]) for row in inside] + [(r["text"], None) for r in outside]


def collect(sets, models):
    """Return, for each ranker, a list of (set, candidates, the right column or -1)."""
    found = {"words": [], "meaning": []}
    rows = {name: training_rows(sets / name) for name in ROUNDS}
    for name, rounds in ROUNDS.items():
        chance, everyone = random.Random(name), read_agents(sets / name)
        # Other sets overlap in subject, except these.
        others = rows["hwu64" if name == "banking77" else "banking77"]
        others = others + [row for row in rows["clinc150"] if row["agent"] is None] * 50
        if name in NOT_ENGLISH:
            others = rows[(NOT_ENGLISH - {name}).pop()] if name == "parakqc" else others
        vectors = models.main.encode([f"{one.name}: {one.card.description}" for one in everyone])
        for _ in range(rounds):
            agents, examples, rest = draw_registry(everyone, vectors, rows[name], chance)
            foreign = name in NOT_ENGLISH or (len(examples) < 200 and chance.random() < 0.12)
            used = Models(models.multilingual if foreign else models.main)
            topics = Topics(agents, used.with_vectors(examples))
            words = WordIndex(topics)
            indexes = {
                "words": Index(topics, words, None),
                "meaning": Index(topics, words, used.main),
            }
            for text, agent in draw_tasks(agents, rest, others, chance):
                # An English task stands in for a translated one by sharing no word with the cards.
                hidden = foreign and name not in NOT_ENGLISH
                encoded = used.main.encode([gist_of(used.main.legible(text))])
                for kind, index in indexes.items():
                    own = words_of(text)
                    own = [word[::-1] + "q" for word in own] if hidden and index.encoder else own
                    evidence = index.compare(
                        words.compare([own]), encoded if index.encoder else None
                    )
                    unread = foreign and index.encoder is not None
                    batch = shortlist(topics, index, evidence, topics.described, unread)
                    one = Candidates(*(field[0] for field in batch))
                    right = [agent in topics.agents[card] for card in one.cards]
                    found[kind].append((name, one, right.index(True) if any(right) else -1))
        print(name, len(found["words"]), flush=True)
    return found


def fit(cases, hidden=HIDDEN, decay=DECAY):
    """Minimize the cross entropy of a softmax over each case's candidates and "none"."""
    own = np.concatenate([one.features.T for _, one, _ in cases])
    shared = np.array([[*one.features.max(1), *one.context] for _, one, _ in cases], np.float32)
    counts = np.array([len(one.cards) for _, one, _ in cases])
    starts = counts.cumsum() - counts
    right = np.array([start + at for start, (*_, at) in zip(starts, cases, strict=True) if at >= 0])
    shapes = {
        "own": (hidden, own.shape[1]),
        "shared": (hidden, shared.shape[1]),
        "output": (hidden,),
        "direct": (own.shape[1],),
    }
    bounds = np.cumsum([np.prod(shape) for shape in shapes.values()])

    def unpack(flat):
        parts = np.split(flat.astype(np.float32), bounds[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes.values(), strict=True)]

    def loss(flat):
        first, second, output, direct = unpack(flat)
        units = np.tanh(own @ first.T + (shared @ second.T).repeat(counts, 0))
        logits = (units @ output + own @ direct).astype(float)
        odds = np.exp(logits)
        totals = 1 + np.add.reduceat(odds, starts)
        error = (odds / totals.repeat(counts)).astype(np.float32)
        error[right] -= 1
        back = (1 - units * units) * output * error[:, None]
        parts = back.T @ own, np.add.reduceat(back, starts).T @ shared, error @ units, error @ own
        gradient = np.concatenate([part.ravel() for part in parts]) / len(cases)
        entropy = (np.log(totals).sum() - logits[right].sum()) / len(cases)
        return entropy + decay * flat @ flat, gradient + 2 * decay * flat

    start = np.random.default_rng(0).normal(0, 0.3, bounds[-1])
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 400})
    parts = (part.astype(float).round(3).tolist() for part in unpack(best.x))
    return dict(zip(shapes, parts, strict=True))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="where vectors are kept")
    parser.add_argument("--without", nargs="*", default=[], help="sets to leave out of the fit")
    options = parser.parse_args()
    threadpool_limits(1)
    models = load_models(Matching()).with_multilingual()
    remember_vectors(models, options.cache)
    weights = {
        kind: fit([case for case in cases if case[0] not in options.without])
        for kind, cases in collect(options.sets, models).items()
    }
    Path(matching.__file__).with_name("ranker.json").write_text(json.dumps(weights) + "\n")


if __name__ == "__main__":
    main()
