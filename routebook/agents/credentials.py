"""Turns an agent's named secrets into request headers and a TLS context."""

import asyncio
import json
import math
import os
import ssl
import time
from pathlib import Path
from urllib.parse import quote

import httpx

from routebook.schemas import limits
from routebook.schemas.agents import Access, OAuth
from routebook.schemas.errors import RoutebookError

_TOKEN_TIMEOUT_S = 10
_TOKEN_REPLY_BYTES = 64 * limits.KIB
_FAILURE_KEPT_S = 1.0  # so that a crowd of calls does not ask a broken token service once each


class CredentialProblem(RoutebookError):
    """A secret cannot be had. `passing` says that the same request may work later."""

    def __init__(self, message: str, *, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


class Credentials:
    """One agent's secrets: read at first use, and again when they expire or are refused."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._headers: dict[str, str] = {}
        self._secrets: list[str] = []
        self._failure: CredentialProblem | None = None
        self._good_until = 0.0
        self._reading = asyncio.Lock()

    async def headers(self) -> dict[str, str]:
        if time.monotonic() >= self._good_until:
            async with self._reading:
                if time.monotonic() >= self._good_until:
                    await self._read()
        if self._failure:
            raise CredentialProblem(str(self._failure), passing=self._failure.passing)
        return self._headers

    async def renew(self, refused: dict[str, str]) -> bool:
        """Reads the secrets again after a refusal, and says whether another try could differ."""
        if refused is self._headers:  # else another call has already done so
            self._good_until = 0.0
        return await self.headers() != refused

    def redact(self, text: str) -> str:
        """Agents like to quote the key that they refuse."""
        for secret in self._secrets:
            if len(secret) > 3:  # a shorter value would match ordinary words
                text = text.replace(secret, "[secret]")
        return text

    async def _read(self) -> None:
        access = self._access
        life_s = math.inf
        try:
            keys = {name: _from_environment(source) for name, source in access.headers_env}
            keys |= {name: _from_file(source) for name, source in access.headers_file}
            if access.oauth:
                token, life_s = await _grant(access.oauth, access)
            else:
                token = _secret(access.token_env, access.token_file).removeprefix("Bearer ")
        except CredentialProblem as problem:
            self._failure, life_s = problem, _FAILURE_KEPT_S
        else:
            self._failure = None
            self._headers = keys | ({"Authorization": f"Bearer {token}"} if token else {})
            # The last word is the secret of a value such as "Basic dXNlcg==".
            fresh = [value.split()[-1] for value in self._headers.values()]
            earlier = self._secrets[: 2 * len(fresh)]  # calls in flight still carry these
            self._secrets = list(dict.fromkeys(fresh + earlier))
        self._good_until = time.monotonic() + life_s


def refusal(status: int, with_credentials: bool) -> str:
    """Words for an agent's 401 or 403."""
    if with_credentials:
        mend = "it refuses the credentials; check that they are current and meant for this agent"
    else:
        mend = "it wants credentials; set token_env, token_file, headers_env or oauth"
    return f"answered HTTP {status}: {mend}"


def tls_context(access: Access) -> ssl.SSLContext:
    """Trusts the private CA alone, where one is named, and shows the client certificate."""
    try:
        context = ssl.create_default_context(cafile=access.ca_file)
    except OSError as error:
        raise CredentialProblem(
            f"ca_file {access.ca_file} cannot be used ({error.strerror}); name a PEM certificate"
        ) from None
    if access.client_cert:
        try:
            # Without a password of ours, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(access.client_cert, access.client_key, password="")
        except OSError as error:
            raise CredentialProblem(
                f"client_cert {access.client_cert} cannot be used ({error.strerror}); name a PEM "
                "certificate, with its unencrypted key in the same file or in client_key"
            ) from None
    return context


def _secret(variable: str | None, path: str | None) -> str:
    if variable:
        return _from_environment(variable)
    return _from_file(path) if path else ""


def _from_environment(variable: str) -> str:
    if variable not in os.environ:
        raise CredentialProblem(
            f"the environment variable {variable} is not set; set it where Routebook runs"
        )
    return _checked(os.environ[variable], f"the environment variable {variable}")


def _from_file(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise CredentialProblem(
            f"the secret file {path} cannot be read ({error.strerror}); put it where Routebook runs"
        ) from None
    return _checked(text, f"the secret file {path}")


def _checked(secret: str, source: str) -> str:
    secret = secret.strip()
    if not secret:
        raise CredentialProblem(f"{source} is empty; put the secret in it")
    if not (secret.isascii() and secret.isprintable()):
        raise CredentialProblem(f"{source} must hold the secret alone, as one line of ASCII")
    return secret


async def _grant(oauth: OAuth, access: Access) -> tuple[str, float]:
    """An OAuth2 client-credentials token, and the seconds for which to use it."""
    secret = _secret(oauth.client_secret_env, oauth.client_secret_file)
    form = {"grant_type": "client_credentials"}
    if oauth.scopes:
        form["scope"] = " ".join(oauth.scopes)
    if oauth.audience:
        form["audience"] = oauth.audience
    trust = tls_context(access)
    trust.load_default_certs()  # a private agent may well use a public token service
    service = f"the token service at {oauth.token_url}"
    try:
        async with (
            asyncio.timeout(_TOKEN_TIMEOUT_S),
            httpx.AsyncClient(verify=trust, trust_env=False, timeout=None) as client,
        ):
            basic = httpx.BasicAuth(quote(oauth.client_id, safe=""), quote(secret, safe=""))
            status, body = await _post(client, oauth.token_url, form, basic)
            if status in (400, 401):  # RFC 6749 allows two places for the secret
                form |= {"client_id": oauth.client_id, "client_secret": secret}
                status, body = await _post(client, oauth.token_url, form, None)
    except (httpx.HTTPError, OSError):
        raise CredentialProblem(f"{service} cannot be reached", passing=True) from None
    if status == 429 or status >= 500:
        raise CredentialProblem(f"{service} answered HTTP {status}", passing=True)
    if status != 200:
        raise CredentialProblem(
            f"{service} answered HTTP {status}; check token_url, client_id, the secret and scopes"
        )
    try:
        reply = json.loads(body)
        life_s = float(reply.get("expires_in") or math.inf)
        return _checked(reply["access_token"], f"the token from {service}"), life_s * 0.9
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CredentialProblem(f"{service} gave no access_token; check token_url") from None


async def _post(
    client: httpx.AsyncClient, url: str, form: dict[str, str], auth: httpx.Auth | None
) -> tuple[int, bytes]:
    accept = {"Accept": "application/json", "Accept-Encoding": "identity"}
    async with client.stream("POST", url, data=form, auth=auth, headers=accept) as response:
        return response.status_code, await read_up_to(response, _TOKEN_REPLY_BYTES)


async def read_up_to(response: httpx.Response, limit_bytes: int) -> bytes:
    """The body, or enough of it to show that it is longer than the limit."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > limit_bytes:
            break
    return bytes(body)
