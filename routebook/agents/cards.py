"""Fetches agents' cards, and says what is wrong when that fails. Every command uses this loader."""

import asyncio
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import aiohttp
from msgspec.structs import replace

from routebook.agents import addresses, card_shapes
from routebook.agents.addresses import shown
from routebook.agents.client import AgentClient
from routebook.agents.dialects import CURRENT_HEADERS, HttpRequest
from routebook.agents.errors import (
    GATEWAY_STATUSES,
    AmbiguousError,
    CallError,
    CardProblem,
    Failure,
    PermanentError,
    Throttled,
    Unreached,
)
from routebook.agents.reading import read_up_to
from routebook.agents.session import open_session
from routebook.agents.transport import Transport
from routebook.schemas import limits
from routebook.schemas.agents import Access, Agent, Card

FETCH_S = 10
_FETCHES_AT_ONCE = 32
_LOAD_S = 30  # for all the cards of a configuration
# Some servers show their 1.0 interfaces only when asked in that version.
_HEADERS = {"Accept": "application/json"} | CURRENT_HEADERS
_max_age = re.compile(r"(?i)(?:^|[ ,])max-age=\"?(\d{1,9})").search


class _HostProblem(CardProblem):
    """A problem that every path on the host would have."""


class _CardReply(NamedTuple):
    status: int
    body: bytes = b""
    etag: str = ""
    max_age_s: int = 0


@dataclass
class _CardSource:
    """Where one agent's card comes from, and the reply that last held it."""

    settings: Agent  # without its card
    transport: Transport
    headers: dict[str, str]
    place: str = ""
    reply: _CardReply | None = None
    client: AgentClient | None = None
    had_extended_card: bool = False


class CardFetcher:
    """Fetches cards, and keeps connections, credentials and each card's `ETag` between fetches."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._sources: dict[str, _CardSource] = {}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return open_session()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def load(
        self, agents: Iterable[Agent], known: Mapping[str, Agent] = {}
    ) -> tuple[tuple[Agent, ...], dict[str, CardProblem]]:
        """Return the agents with their cards, and the problem with each card that was not read.

        An agent that has a card keeps it. One whose card is not read gets the card that it has in
        `known`, if that came from the same place.
        """
        loaded = {agent.name: agent for agent in agents}
        late = CardProblem(f"its card was not read within the {_LOAD_S} s that all cards may take")
        problems = {name: late for name, agent in loaded.items() if not agent.card}

        async def fetch(agent: Agent) -> None:
            try:
                loaded[agent.name] = replace(agent, card=await self.fetch(agent))
                del problems[agent.name]
            except CardProblem as problem:
                problems[agent.name] = problem

        with suppress(TimeoutError):
            async with asyncio.timeout(_LOAD_S), asyncio.TaskGroup() as group:
                for name in list(problems):
                    group.create_task(fetch(loaded[name]))
        for name in problems.keys() & known.keys():
            if _card_origin(known[name]) == _card_origin(loaded[name]):
                loaded[name] = replace(loaded[name], card=known[name].card)
        return tuple(loaded.values()), problems

    async def fetch(self, agent: Agent) -> Card:
        address = shown(agent.card_url or agent.url)
        try:
            async with self._slots, asyncio.timeout(FETCH_S):
                source = self._source(agent)
                document = await self._public_card(source)
                card = _parsed(source.place, document)
                if card_shapes.has_extended_card(document):
                    return await self._extended_card(replace(agent, card=card)) or card
                return card
        except TimeoutError:
            raise CardProblem(
                f"{address} did not answer within {FETCH_S:g} s; "
                "check the address, and that the agent is running",
                down=True,
            ) from None
        except ValueError:  # such as a NUL in a file's path
            raise CardProblem(f"the address or credentials of {address} are malformed") from None

    def max_age_s(self, name: str) -> int:
        """Return how long the agent's last reply said that its card may be kept."""
        source = self._sources.get(name)
        return source.reply.max_age_s if source and source.reply else 0

    async def answers(self, agent: Agent) -> bool:
        """Whether any server answers at the agent's address, even with an error."""
        try:
            async with self._slots, asyncio.timeout(FETCH_S):
                await self._get(self._source(agent), agent.url)
        except TimeoutError:
            return False
        except CardProblem as problem:
            return not problem.down
        except ValueError:
            pass
        return True

    async def probe(self, agent: Agent) -> CallError | None:
        """Make a call that runs nothing, as `AgentClient.probe` does."""
        async with self._slots:
            return await self.client(agent).probe()

    def client(self, agent: Agent) -> AgentClient:
        source = self._source(agent)
        if not source.client or source.client.endpoint != agent.endpoint:
            source.client = AgentClient(self._session, agent.endpoint)
        return source.client

    def _source(self, agent: Agent) -> _CardSource:
        settings, source = replace(agent, card=None), self._sources.get(agent.name)
        if source and source.settings == settings:
            return source
        url, access, headers = agent.card_url or agent.url, agent.access, _HEADERS
        if addresses.same_origin(agent.url, url):
            headers = headers | AgentClient(self._session, settings.endpoint).session_headers
        else:
            access = Access(ca_file=access.ca_file)  # secrets go only to the agent's own origin
        source = _CardSource(settings, Transport(self._session, url, access), headers)
        self._sources[agent.name] = source
        return source

    async def _public_card(self, source: _CardSource) -> object:
        """Return the card's JSON, from where it last was or else from the first place with one."""
        agent, problems = source.settings, []
        places = {agent.card_url: "certain"} if agent.card_url else addresses.card_places(agent.url)
        for place in sorted(places, key=lambda place: place != source.place):
            try:
                reply = await self._get(source, place)
                if reply.status in (404, 405):
                    continue
                document = _document(place, reply)
                card = _parsed(place, document)
            except CardProblem as problem:
                if type(problem) is _HostProblem and places[place] == "certain":
                    raise
                if places[place] == "certain":
                    problems.append(problem)
                continue
            # A card further up is another agent's, unless it names this URL as its endpoint.
            names_url = any(addresses.is_endpoint(agent.url, i.url) for i in card.interfaces)
            if places[place] == "above" and not names_url:
                continue
            if places[place] == "itself" and not (card.interfaces or card.skills):
                continue  # some other JSON that has a name
            source.place, source.reply = place, reply if reply.etag else reply._replace(body=b"")
            # A card stays in the log for ever, so it must not carry a secret that the agent echoes.
            return source.transport.redactor.redact_answer(_verified(place, document, agent))
        if problems:
            raise problems[0]
        raise CardProblem(
            f"a server answers, but has no agent card at {shown(next(iter(places)))}; check the "
            'port and the path, or set card_url, or give the card as a file with card = "FILE"'
        )

    async def _extended_card(self, agent: Agent) -> Card | None:
        """Return the card that the agent shows after sign-in, or None if it refuses to."""
        place = f"{shown(agent.url)} (extended card)"
        try:
            document = await self.client(agent).extended_card()
        except (PermanentError, Failure):
            return None
        except CallError as error:
            # The public card would drop skills until the next fetch, so keep the card in force.
            if self._source(agent).had_extended_card:
                raise CardProblem(f"{place}: {error.message}") from None
            return None
        if not card_shapes.is_card(document):
            return None
        self._source(agent).had_extended_card = True
        card = _parsed(place, _verified(place, card_shapes.plain_json(document), agent))
        return card if card.interfaces else replace(card, interfaces=agent.endpoint.interfaces)

    async def _get(self, source: _CardSource, place: str) -> _CardReply:
        cached = source.reply if place == source.place else None
        condition = {"If-None-Match": cached.etag} if cached and cached.etag else {}
        transport = source.transport
        try:
            try:
                response = await transport.open(
                    HttpRequest(place, None, source.headers | condition)
                )
                async with response:
                    body = await read_up_to(response, limits.CARD_BYTES + 1)
            except (aiohttp.ClientError, OSError) as error:
                raise transport.broken(error) from None
        except AmbiguousError:
            raise _HostProblem(
                f"{transport.address} took the connection and gave no HTTP answer; check the "
                "port, http:// against https://, and whether it requires a client_cert",
                down=True,
            ) from None
        except CallError as error:
            message = transport.redactor.redact(error.message)
            kind = CardProblem if error.code in ("unauthorized", "forbidden") else _HostProblem
            raise kind(message, down=isinstance(error, Unreached | Throttled)) from None
        if response.status in GATEWAY_STATUSES:
            raise _HostProblem(
                f"{shown(place)} answered HTTP {response.status}: "
                "the agent is starting, overloaded or down behind a proxy",
                down=True,
            )
        age = _max_age(response.headers.get("Cache-Control", ""))
        if response.status == 304 and cached and condition:
            return cached._replace(max_age_s=int(age[1])) if age else cached
        etag = response.headers.get("ETag", "")
        return _CardReply(response.status, body, etag, int(age[1]) if age else 0)


def _card_origin(agent: Agent) -> tuple[str | None, ...]:
    return agent.url, agent.card_url, agent.card_key


def _document(place: str, reply: _CardReply) -> object:
    if reply.status != 200:
        raise CardProblem(f"{shown(place)} answered HTTP {reply.status}; see the agent's own log")
    if reply.body.lstrip().startswith(b"<"):
        raise CardProblem(f"{shown(place)} is a web page, not a card; check the port and the path")
    with _with_address(place):
        return card_shapes.decode_card(reply.body)


def _parsed(place: str, document: object) -> Card:
    with _with_address(place):
        return card_shapes.parse_card(document)


def _verified(place: str, document: object, agent: Agent) -> object:
    if not agent.card_key:
        return document
    from routebook.agents.card_signature import signed_part

    with _with_address(place):
        return signed_part(document, agent.card_key)


@contextmanager
def _with_address(place: str) -> Iterator[None]:
    """Put a card's address before the message of a problem with it."""
    try:
        yield
    except CardProblem as problem:
        raise CardProblem(f"{shown(place)}: {problem}") from None
