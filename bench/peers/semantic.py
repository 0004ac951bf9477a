"""Runs semantic-router on one set for `bench.routing`: semantic.py CARDS ROWS.

It gets the same model as Routebook at full precision, one thread, and every text on the cards.
"""

import os

os.environ.update(
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",  # else importing the peer downloads a price list
)

import json
import logging
import re
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from semantic_router import Route
from semantic_router.encoders import DenseEncoder
from semantic_router.routers import SemanticRouter
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"


def make_encoder(weights):
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, weights), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    seen = {}

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        seen[text] = (mean / np.linalg.norm(mean)).tolist()
        return seen[text]

    class Encoder(DenseEncoder):
        def __call__(self, docs):
            return list(map(embed, docs))

    # 0.5 is the threshold of the peer's own local encoders.
    return Encoder(name=MODEL, score_threshold=0.5), seen


def route_for(card, history):
    name = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", card["name"])
    utterances = [f"{name}: {card['description']}"]
    for skill in card["skills"]:
        heading = dict.fromkeys([skill["name"], skill["description"], *skill["tags"]])
        utterances += [". ".join(heading), *skill["examples"]]
    utterances += [row["text"] for row in history if row["agent"] == card["name"]]
    return Route(name=card["name"], utterances=utterances)


def make_router(cards, weights="onnx/model.onnx", history=()):
    """The router, and the vector of each text that it has encoded."""
    logging.disable(logging.WARNING)
    encoder, vectors = make_encoder(weights)
    routes = [route_for(card, history) for card in cards]
    return SemanticRouter(encoder=encoder, routes=routes, auto_sync="local"), vectors


def score(rows, picks):
    def share(in_scope):
        pairs = zip(rows, picks, strict=True)
        right = [pick == row["agent"] for row, pick in pairs if bool(row["agent"]) == in_scope]
        return sum(right) / len(right) if right else None

    return {"accuracy": share(True), "out_of_scope_recall": share(False)}


def main(cards_file, rows_file):
    rows = [json.loads(line) for line in Path(rows_file).read_bytes().splitlines()]
    router, vectors = make_router(json.loads(Path(cards_file).read_bytes()))

    started = time.process_time()
    picks = [router(row["text"]).name for row in rows]
    default = score(rows, picks) | {
        "us_per_task": 1e6 * (time.process_time() - started) / len(rows)
    }

    router.set_threshold(0.0)
    router.aggregation_method = max
    best = score(rows, [router(vector=vectors[row["text"]]).name for row in rows])
    print(json.dumps({"default": default, "never refusing": best}))


if __name__ == "__main__":
    main(*sys.argv[1:])
