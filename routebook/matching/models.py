"""Loads the sentence models that the `[matcher]` settings name."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from routebook.matching import model_files
from routebook.matching.encoders import ApiEncoder, Encoder, ModelUnavailable, OnnxEncoder
from routebook.matching.model_files import ENGLISH_MODEL, MULTILINGUAL_MODEL, Progress
from routebook.matching.passages import passages_of
from routebook.matching.text import gist_of
from routebook.schemas.rules import EmbeddingsApi, Matching

__all__ = ["NO_MODELS", "ModelUnavailable", "Models", "Progress", "load_models"]


class Models(NamedTuple):
    main: Encoder | None = None
    multilingual: Encoder | None = None  # reads what the main model cannot
    pending: str | None = None  # the multilingual model that is configured, but not yet loaded

    @property
    def loaded(self) -> list[Encoder]:
        return [encoder for encoder in (self.main, self.multilingual) if encoder]

    def needs_multilingual(self, texts: Iterable[str]) -> bool:
        """Whether `with_multilingual` would let one of the texts be read."""
        if not (self.pending and self.main):
            return False
        return not all(self.main.can_read(passages_of(text)[0]) for text in texts)

    def with_multilingual(
        self, *, download: bool = True, progress: Progress | None = None
    ) -> "Models":
        """Return these models and the multilingual one, if any is configured. Blocks."""
        return Models(self.main, _load(self.pending, download, progress)) if self.pending else self

    def embed(self, text: str, known: Mapping[str, bytes] = {}) -> dict[str, bytes]:
        """Return an example's vector from each loaded model, computing those not in `known`."""

        def vector(encoder: Encoder) -> bytes:
            gist = gist_of(encoder.legible(passages_of(text)[0]))
            return encoder.encode([gist]).astype(np.float16).tobytes()

        return {one.name: known.get(one.name) or vector(one) for one in self.loaded}


NO_MODELS = Models()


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
