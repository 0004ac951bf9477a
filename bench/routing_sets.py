"""Reads folders of labelled routing sets, and keeps their texts' vectors between runs."""

import atexit
import json
import pickle
from pathlib import Path

import msgspec
import numpy as np

from routebook.schemas.agents import Agent, Card, Skill


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def read_agents(folder):
    agents = []
    for card in json.loads(Path(folder, "agents.json").read_bytes()):
        name, skills = card["name"], msgspec.convert(card["skills"], tuple[Skill, ...])
        card = Card(name, card["description"], skills)
        agents.append(Agent(name=name, uri=name, url="http://127.0.0.1:1", card=card))
    return agents


def remember_vectors(models, folder):
    """Make the models look each text up in `folder` before they encode it."""
    folder.mkdir(parents=True, exist_ok=True)
    for encoder in models.loaded:
        _remember(encoder, folder / f"{encoder.name[-12:]}.pickle")


def _remember(encoder, path):
    def stored():
        return pickle.loads(path.read_bytes()) if path.exists() else {}

    known, encode = stored(), encoder.encode
    count = len(known)

    def cached(texts):
        new = [text for text in texts if text not in known]
        known.update(zip(new, encode(new), strict=True))
        return np.array([known[text] for text in texts], np.float32).reshape(-1, encoder.dimensions)

    @atexit.register
    def save():
        if len(known) > count:
            path.with_suffix(".new").write_bytes(pickle.dumps(stored() | known))
            path.with_suffix(".new").replace(path)

    encoder.encode = cached
