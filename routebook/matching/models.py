"""Loads the sentence models that the `[matcher]` settings name."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from routebook.matching import model_files
from routebook.matching.encoders import ApiEncoder, Encoder, Floats, ModelUnavailable, OnnxEncoder
from routebook.matching.examples import Example
from routebook.matching.model_files import ENGLISH_MODEL, MULTILINGUAL_MODEL, Progress
from routebook.matching.passages import passage_of
from routebook.matching.text import gist_of
from routebook.schemas.rules import EmbeddingsApi, Matching

__all__ = ["NO_MODELS", "ModelUnavailable", "Models", "Progress", "load_models"]

STRAY_SHARE = 0.01


class Models(NamedTuple):
    main: Encoder | None = None
    multilingual: Encoder | None = None  # reads what the main model cannot
    pending: str | None = None  # the multilingual model that is configured, but not yet loaded

    @property
    def loaded(self) -> list[Encoder]:
        return [encoder for encoder in (self.main, self.multilingual) if encoder]

    def needs_multilingual(self, texts: Iterable[str]) -> bool:
        """Whether `with_multilingual` is worth its download for one of the texts."""
        if not (self.pending and self.main):
            return False
        return any(self.main.is_foreign(passage_of(text)) for text in texts)

    def needs_multilingual_to_learn(self, examples: Sequence[Example]) -> bool:
        """Whether more than a stray few of the examples need the multilingual model."""
        unread = sum(self.needs_multilingual([example.text]) for example in examples)
        return unread > STRAY_SHARE * len(examples)

    def with_multilingual(
        self, *, download: bool = True, progress: Progress | None = None
    ) -> "Models":
        """Return these models and the multilingual one, if any is configured. Blocks."""
        return Models(self.main, _load(self.pending, download, progress)) if self.pending else self

    def embed(self, text: str, known: Mapping[str, bytes] = {}) -> dict[str, bytes]:
        """Return an example's vector from each loaded model, computing those not in `known`."""
        return dict(self.with_vectors([Example(text, None, vectors=known)])[0].vectors)

    def with_vectors(self, examples: Sequence[Example]) -> list[Example]:
        """Return the examples, each with a vector from every loaded model and no other."""
        vectors: list[dict[str, bytes]] = [{} for _ in examples]
        for encoder in self.loaded:
            name, missing = encoder.name, []
            for at, example in enumerate(examples):
                vectors[at][name] = example.vectors.get(name, b"")
                if len(vectors[at][name]) != 2 * encoder.dimensions:
                    missing.append(at)
            gists = [gist_of(encoder.legible(passage_of(examples[at].text))) for at in missing]
            for at, vector in zip(missing, encoder.encode(gists).astype(np.float16), strict=True):
                vectors[at][name] = vector.tobytes()
        return [one._replace(vectors=own) for one, own in zip(examples, vectors, strict=True)]


NO_MODELS = Models()


def stored_vector(example: Example, encoder: Encoder) -> Floats:
    return np.frombuffer(example.vectors[encoder.name], np.float16).astype(np.float32)


def load_models(
    settings: Matching, *, download: bool = True, progress: Progress | None = None
) -> Models:
    """Load the main model. Blocks while it downloads, and raises `ModelUnavailable`."""
    model, multilingual = settings.model, settings.multilingual_model
    if isinstance(model, EmbeddingsApi):
        return Models(ApiEncoder(model))
    if model == "none":
        return NO_MODELS
    main = _load(ENGLISH_MODEL if model == "default" else model, download, progress)
    if multilingual == "default":
        multilingual = "none" if model == MULTILINGUAL_MODEL else MULTILINGUAL_MODEL
    return Models(main, pending=None if multilingual == "none" else multilingual)


def _load(source: str, download: bool, progress: Progress | None) -> Encoder:
    local = model_files.is_folder(source)
    try:
        if local:
            files = model_files.in_folder(Path(source).expanduser())
        else:
            files = model_files.on_hub(source, download, progress)
        return OnnxEncoder(files)
    except Exception as error:  # the hub, onnxruntime and tokenizers share no narrower class
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        failure = "cannot be fetched from the hub" if download and not local else "cannot be loaded"
        raise ModelUnavailable(f"the sentence model {source} {failure}: {cause}") from error
