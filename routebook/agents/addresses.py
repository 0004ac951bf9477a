"""Where an agent's card and its endpoint may be, given the one URL in the configuration.

Every address made here has the configured origin, so credentials can go nowhere else.
"""

import re
from urllib.parse import SplitResult, urljoin, urlsplit

_CARD_NAMES = ("/.well-known/agent-card.json", "/.well-known/agent.json")
# The end of a card's own address: a file, or Vertex Agent Engine's or Azure AI Foundry's path.
_card_path = re.compile(r"/([^/]*\.json|v1/card/?|agentCard/v[\d.]+/?)$").search
_PORTS = {"http": 80, "https": 443}


def shown(url: str) -> str:
    """Return a URL without the parts that may hold a secret."""
    parts = _split(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def same_origin(url: str, other: str) -> bool:
    try:
        return _origin(urlsplit(url)) == _origin(urlsplit(other))
    except ValueError:
        return False


def redirected(url: str, location: str) -> str:
    try:
        return urljoin(url, location)
    except ValueError:
        return ""


def card_places(url: str) -> dict[str, str]:
    """Return the URLs to try for the card, in order, each with its kind.

    A "certain" place holds this agent's card. The URL "itself" may return a card or anything else.
    A card "above" the URL is this agent's only if it names the URL as its endpoint.
    """
    parts = urlsplit(url)
    if _card_path(parts.path):
        return {url: "certain"}

    def well_known(folder: str, kind: str) -> dict[str, str]:
        return {parts._replace(path=folder + name).geturl(): kind for name in _CARD_NAMES}

    folder = _prefix(parts)
    places = well_known(folder, "certain") | {url: "itself"}
    while folder:
        folder = folder.rpartition("/")[0]
        places |= well_known(folder, "above")
    return places


def is_endpoint(url: str, advertised: str) -> bool:
    """Whether a card's address names the configured URL, allowing for a proxy's prefix."""
    path, offered = _prefix(urlsplit(url)), _split(advertised).path.rstrip("/")
    return bool(offered) and path.endswith(offered)


def endpoints(url: str, advertised: str = "") -> list[str]:
    """Return the URLs at which the endpoint that a card advertises may be, likeliest first.

    Behind a proxy an agent knows neither its host nor its path prefix, and the same path
    without the prefix may be another agent's. It is tried only if the ports show no proxy.
    """
    configured, offered = urlsplit(url), _split(advertised)
    prefix = _prefix(configured)
    is_folder = configured.path.endswith(("/", ".json")) or not prefix
    own = prefix + "/" if is_folder else prefix
    path = "/" + offered.path.lstrip("/")
    if not advertised:
        paths = [own]
    elif (path + "/").startswith(prefix + "/"):
        paths = [path, own]
    elif path == "/" or is_endpoint(url, advertised):
        paths = [own, prefix + "/"]
    elif same_origin(url, advertised):
        paths = [path, prefix + path, own]
    else:
        paths = [prefix + path, own]
    if advertised and offered.netloc.rpartition(":")[2] == configured.netloc.rpartition(":")[2]:
        paths.append(path)
    query = configured.query or offered.query
    places = (configured._replace(path=path, query=query, fragment="").geturl() for path in paths)
    return list(dict.fromkeys(places))


def _split(url: str) -> SplitResult:
    try:
        # A card may say "0.0.0.0:9000/a2a", which has a host although it has no scheme.
        return urlsplit(url if "://" in url or url.startswith("/") else f"//{url}")
    except ValueError:
        return urlsplit("")


def _origin(parts: SplitResult) -> tuple[str, str | None, int | None]:
    return parts.scheme, parts.hostname, parts.port or _PORTS.get(parts.scheme)


def _prefix(parts: SplitResult) -> str:
    """Return the path of the agent's folder, from a URL of that folder or of the card in it."""
    card = _card_path(parts.path)
    path = parts.path[: card.start()] if card else parts.path
    return path.rstrip("/").removesuffix("/.well-known")
