"""Times semantic-router with the int8 model for `bench.router`: semantic_timed.py CARDS HISTORY.

Each line of input has some texts. The answer has the route of each, and the CPU time of all.
"""

import json
import sys
import time
from pathlib import Path

from bench.peers.semantic import make_router


def main(cards_file, history_file):
    cards = json.loads(Path(cards_file).read_bytes())
    history = [json.loads(line) for line in Path(history_file).read_bytes().splitlines()]
    router, _ = make_router(cards, "onnx/model_quantized.onnx", history)
    for line in sys.stdin:
        texts, began = json.loads(line)["texts"], time.process_time()
        picks = [router(text).name for text in texts]
        print(json.dumps({"picks": picks, "cpu_s": time.process_time() - began}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
