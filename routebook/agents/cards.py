"""Fetches agents' cards, and says in plain words what is wrong when that fails."""

import asyncio
import socket
from typing import Self

import httpx

from routebook.agents import addresses
from routebook.agents.addresses import shown
from routebook.agents.card_shapes import CardProblem, parse_card
from routebook.agents.credentials import (
    CredentialProblem,
    Credentials,
    read_up_to,
    refusal,
    tls_context,
)
from routebook.agents.tls_failures import tls_trouble
from routebook.schemas import limits
from routebook.schemas.agents import Access, Card

_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "identity",
    "A2A-Version": "1.0",  # some servers show their 1.0 interfaces only when asked so
    "User-Agent": "routebook",
}
_GATEWAY_FAILURES = (502, 503, 504)
_MAX_REDIRECTS = 5


class CardFetcher:
    """Keeps connections and credentials between fetches."""

    def __init__(self, timeout_s: float = 10) -> None:
        self._timeout_s = timeout_s
        self._credentials: dict[Access, Credentials] = {}
        # A bare transport has no cookies, proxies or redirects. One for each agent keeps pools
        # small, which httpx searches from end to end for every request.
        self._transports: dict[tuple[str, Access], httpx.AsyncHTTPTransport] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._transports:
            await self._transports.popitem()[1].aclose()

    async def fetch(self, url: str, access: Access) -> Card:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._search(url, access)
        except TimeoutError:
            raise CardProblem(
                f"{shown(url)} did not answer within {self._timeout_s:g} s; "
                "check the address, and that the agent is running",
                down=True,
            ) from None
        except CredentialProblem as problem:
            raise CardProblem(str(problem), down=problem.passing) from None
        except (ValueError, httpx.InvalidURL):  # such as a NUL in a path, or a token URL's bad host
            raise CardProblem(f"the address or credentials of {shown(url)} are malformed") from None

    async def answers(self, url: str, access: Access) -> bool:
        """Whether the agent is there. Its other faults are for a task's Result to tell."""
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._get(url, access, url, {})
        except TimeoutError:
            return False
        except CardProblem as problem:
            return not problem.down
        except (CredentialProblem, ValueError, httpx.InvalidURL):
            pass
        return True

    async def _search(self, url: str, access: Access) -> Card:
        credentials = self._credentials.setdefault(access, Credentials(access))
        problems = []
        for place, above in addresses.card_places(url):
            headers = await credentials.headers()
            status, body = await self._get(url, access, place, headers)
            if status in (401, 403) and await credentials.renew(headers):
                headers = await credentials.headers()
                status, body = await self._get(url, access, place, headers)
            try:
                card = _card_in(place, status, body, with_credentials=bool(headers))
            except CardProblem as problem:
                if not above and status not in (404, 405):
                    problems.append(problem)
                continue
            # A card further up is another agent's, unless it names this URL as its endpoint.
            if not above or any(addresses.is_endpoint(url, way.url) for way in card.interfaces):
                return card
        if problems:
            raise problems[0]
        raise CardProblem(
            f"a server answers, but has no agent card at {shown(addresses.card_places(url)[0][0])}"
            '; check the port and the path, or give the card as a file with card = "FILE"'
        )

    async def _get(
        self, url: str, access: Access, place: str, secrets: dict[str, str]
    ) -> tuple[int, bytes]:
        for _ in range(_MAX_REDIRECTS):
            response, body = await self._exchange(url, access, place, secrets)
            if response.status_code in _GATEWAY_FAILURES:
                raise CardProblem(
                    f"{shown(place)} answered HTTP {response.status_code}: "
                    "the agent is starting, overloaded or down behind a proxy",
                    down=True,
                )
            if not response.has_redirect_location:
                return response.status_code, body
            place = addresses.redirected(place, response.headers["location"])
            if not addresses.same_origin(url, place):
                raise CardProblem(
                    f"{shown(url)} redirects to another origin, {shown(place)[:200]}; "
                    "if that is the agent, set its url to that origin"
                )
        raise CardProblem(f"{shown(url)} redirects in a circle; check the agent's address")

    async def _exchange(
        self, url: str, access: Access, place: str, secrets: dict[str, str], again: bool = False
    ) -> tuple[httpx.Response, bytes]:
        known = (url, access) in self._transports
        if not known:
            secure = url.lower().startswith("https")
            self._transports[url, access] = httpx.AsyncHTTPTransport(
                verify=secure and tls_context(access), trust_env=False
            )
        transport = self._transports[url, access]
        try:
            request = httpx.Request("GET", place, headers=_HEADERS | secrets)
            response = await transport.handle_async_request(request)
            try:
                return response, await read_up_to(response, limits.CARD_BYTES)
            finally:
                await response.aclose()
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError, OverflowError):
            raise CardProblem(
                f"{shown(url)} is not an agent's address; write it like http://localhost:9000"
            ) from None
        except (httpx.HTTPError, OSError) as error:
            # The next try starts afresh, with any certificate that has been replaced.
            if self._transports.get((url, access)) is transport:
                await self._transports.pop((url, access)).aclose()
            if known and not again:  # a kept connection may just have gone stale
                return await self._exchange(url, access, place, secrets, again=True)
            raise _unanswered(url, error) from None


def _card_in(place: str, status: int, body: bytes, *, with_credentials: bool) -> Card:
    if status in (401, 403):
        raise CardProblem(f"{shown(place)} {refusal(status, with_credentials)}")
    if status != 200:
        raise CardProblem(f"{shown(place)} answered HTTP {status}; see the agent's own log")
    if body.lstrip().startswith(b"<"):
        raise CardProblem(f"{shown(place)} is a web page, not a card; check the port and the path")
    try:
        return parse_card(body)
    except CardProblem as problem:
        raise CardProblem(f"{shown(place)}: {problem}") from None


def _unanswered(url: str, error: BaseException) -> CardProblem:
    if trouble := tls_trouble(error):
        return CardProblem(f"{shown(url)}: {trouble}")
    if not isinstance(error, httpx.ConnectError):
        return CardProblem(
            f"{shown(url)} took the connection and gave no HTTP answer; check the port, "
            "http:// against https://, and whether it wants a client_cert",
            down=True,
        )
    cause: BaseException | None = error
    while cause and not isinstance(cause, socket.gaierror):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return CardProblem(f"the host of {shown(url)} is not known; check its spelling", down=True)
    return CardProblem(
        f"nothing is listening at {shown(url)}; start the agent, or check the host and the port",
        down=True,
    )
