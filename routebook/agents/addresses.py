"""Where an agent's card and its endpoint may be, given the one URL in the configuration.

Every address made here has the configured origin, so credentials can go nowhere else.
"""

from urllib.parse import SplitResult, urljoin, urlsplit

_CARD_NAMES = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_PORTS = {"http": 80, "https": 443}


def shown(url: str) -> str:
    """A URL without the parts that may hold a secret."""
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


def card_places(url: str) -> list[tuple[str, bool]]:
    """Where to ask, and whether that place is above the URL, which may then be the endpoint."""
    parts = urlsplit(url)
    if parts.path.endswith(".json"):
        return [(url, False)]
    folders = [_prefix(parts)]
    while folders[-1]:
        folders.append(folders[-1].rpartition("/")[0])
    return [
        (parts._replace(path=folder + name).geturl(), folder != folders[0])
        for folder in folders
        for name in _CARD_NAMES
    ]


def is_endpoint(url: str, advertised: str) -> bool:
    """Whether a card's address names the configured URL, allowing for a proxy's prefix."""
    path, offered = _prefix(urlsplit(url)), _split(advertised).path.rstrip("/")
    return bool(offered) and path.endswith(offered)


def endpoints(url: str, advertised: str = "") -> list[str]:
    """Where the endpoint that a card advertises may really be, likeliest first.

    Behind a proxy an agent knows neither its host nor its path prefix, and the same path
    without the prefix may be another agent's. It is tried only if the ports show no proxy.
    """
    home, offered = urlsplit(url), _split(advertised)
    prefix = _prefix(home)
    own = prefix + "/" if home.path.endswith(("/", ".json")) or not prefix else prefix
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
    if advertised and offered.netloc.rpartition(":")[2] == home.netloc.rpartition(":")[2]:
        paths.append(path)
    query = home.query or offered.query
    places = (home._replace(path=path, query=query, fragment="").geturl() for path in paths)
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
    """The agent's folder, where the URL names the folder or the card in it."""
    path = parts.path.rpartition("/")[0] if parts.path.endswith(".json") else parts.path
    return path.rstrip("/").removesuffix("/.well-known")
