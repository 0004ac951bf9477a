"""`routebook fetch-models`."""

from routebook.cli.options import ConfigFile
from routebook.cli.printing import say, warn
from routebook.client.configs import read_config
from routebook.client.fitting import download_reporter
from routebook.matching.models import load_models
from routebook.schemas.rules import Matching


def fetch_models(*, config: ConfigFile = None) -> None:
    """Download the matcher's models now, so that no task waits for them and no network is needed.

    Parameters
    ----------
    config
        The file whose matcher settings name the models. Without it, the default ones are fetched.
    """
    settings = (read_config(config).matcher if config else None) or Matching()
    progress = download_reporter(warn)
    models = load_models(settings, progress=progress).with_multilingual(progress=progress)
    say("\n".join(f"{model.name} is ready" for model in models.loaded) or "No model is configured")
