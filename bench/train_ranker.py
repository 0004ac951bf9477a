"""Fits the matcher's ranker, and writes routebook/matching/ranker.json.

    uv run python -m bench.train_ranker SETS --cache FOLDER [--without SET...]

SETS is laid out as for `bench.routing`. Each round draws a registry from one set: some of its
agents, with none, some or all of their examples. Some of its tasks are for no agent in it.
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
from routebook.matching.ranking import shortlist
from routebook.matching.text import gist_of, words_of
from routebook.matching.topics import Topics
from routebook.matching.words import WordIndex
from routebook.schemas.rules import Matching

ROUNDS = {
    "toole": 150,
    "clinc150": 70,
    "hwu64": 60,
    "banking77": 60,
    "sgd": 30,
    "xsid": 30,
    "parakqc": 12,
}
NOT_ENGLISH = {"xsid", "parakqc"}
TASKS = 70  # in a round
UNREGISTERED, OFF_TOPIC = 0.12, 0.05  # shares of them
HIDDEN, DECAY = 16, 4e-5


def training_rows(folder):
    if rows := read_rows(folder / "history.jsonl"):
        return rows
    rows = read_rows(folder / "dev.jsonl")
    if "conversation" in rows[0]:  # only the turns that ask for something new
        pairs = zip([{"agent": None}, *rows], rows, strict=False)
        return [row for before, row in pairs if before["agent"] != row["agent"]]
    return rows[::2]


def draw_registry(agents, rows, chance):
    """Return some of the agents, their examples, and the rows that are not examples."""
    size = min(len(agents), chance.choice([1, 2, 2, 3, 5, 10, 10, 20, 20, 50, 200, 200]))
    agents = chance.sample(agents, size)
    per_skill, skills = chance.choice([0, 0, 0, 1, 3, 10, 10]), chance.choice([0, 3, 99, 99, 99])
    uneven = chance.random() < 0.3
    bare = {agent.name for agent in agents if uneven and chance.random() < 0.5}

    def thinned(agent):
        kept = 0 if agent.name in bare else per_skill
        own = chance.sample(agent.card.skills, min(skills, len(agent.card.skills)))
        own = tuple(replace(skill, examples=skill.examples[:kept]) for skill in own)
        return replace(agent, card=replace(agent.card, skills=own))

    rows = chance.sample(rows, len(rows))
    count = min(size * chance.choice([0, 0, 0, 0, 0, 2, 10, 30, 100, 300]), 4_000)
    taught = {agent.name for agent in agents} - bare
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
        for _ in range(rounds):
            agents, examples, rest = draw_registry(everyone, rows[name], chance)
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
                vector = used.main.encode([gist_of(used.main.legible(text))])[0]
                for kind, index in indexes.items():
                    own = words_of(text)
                    own = [word[::-1] + "q" for word in own] if hidden and index.encoder else own
                    evidence = index.compare(words.compare(own), vector if index.encoder else None)
                    unread = foreign and index.encoder is not None
                    one = shortlist(topics, index, evidence, topics.described, unread)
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
