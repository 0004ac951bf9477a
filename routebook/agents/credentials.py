"""Turns an agent's named secrets into request headers."""

import asyncio
import base64
import json
import math
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import aiohttp

from routebook.agents import cloud
from routebook.agents.errors import NotRun, PermanentError, Throttled
from routebook.agents.own_secrets import REFUSAL, holds_own_secret, names_own_secret
from routebook.agents.reading import read_up_to
from routebook.agents.redaction import Redactor
from routebook.agents.session import proxy_for
from routebook.agents.tls import tls_context
from routebook.schemas import limits
from routebook.schemas.agents import Access, OAuth

_TOKEN_TIMEOUT_S = 10
_TOKEN_REPLY_BYTES = 64 * limits.KIB
_FAILURE_KEPT_S = 1.0  # so that many calls at once do not each ask a broken token service
_AWS_KEPT_S = 300  # botocore hands out keys that have at least ten minutes left
_LIFETIME_FRACTION = 0.9  # a token is replaced before it expires
_SCHEME = re.compile(r"^bearer +", re.IGNORECASE)  # a token may be copied with it
# Such a header's value also appears in task ids and paths, which redacting it would break.
_names_an_account = re.compile(
    r"(?i)([\w-]+-)?(tenant|org|organi[sz]ation|project|workspace|region|version)(-?(id|name))?"
).fullmatch


@dataclass(frozen=True)
class SignIn:
    """What authenticates a request. Two are equal if their secrets are."""

    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    signer: cloud.RequestSigner | None = field(default=None, compare=False)


class Credentials:
    """One agent's secrets: read at first use, and again when they expire or are refused."""

    def __init__(self, session: aiohttp.ClientSession, url: str, access: Access) -> None:
        self._session, self._url, self._access = session, url, access
        self._sign_in = SignIn()
        self._failure: NotRun | None = None
        self._valid_until = 0.0
        self._reading = asyncio.Lock()
        self.redactor = Redactor()

    async def current(self) -> SignIn:
        """Return the sign-in to use now.

        Raises `Throttled` if a token service is down, and `PermanentError` for a bad secret.
        """
        if time.monotonic() >= self._valid_until:
            async with self._reading:
                if time.monotonic() >= self._valid_until:
                    await self._refresh()
        if self._failure:
            raise type(self._failure)(self._failure.code, self._failure.message)
        return self._sign_in

    async def renew(self, refused: SignIn) -> bool:
        """Read the secrets again after a refusal. Return whether they have changed."""
        if refused is self._sign_in:  # else another call has already read them again
            self._valid_until = 0.0
        return await self.current() != refused

    async def _refresh(self) -> None:
        try:
            self._sign_in, lifetime_s = await self._read()
        except NotRun as failure:
            self._failure, lifetime_s = failure, _FAILURE_KEPT_S
        else:
            self._failure = None
            self.redactor.learn(self._sign_in.secrets)
        self._valid_until = time.monotonic() + lifetime_s

    async def _read(self) -> tuple[SignIn, float]:
        """Return the sign-in, and the seconds for which to use it."""
        access, lifetime_s = self._access, math.inf
        headers = {name: _from_environment(source) for name, source in access.headers_env}
        headers |= {name: _from_file(source) for name, source in access.headers_file}
        secrets = [value for name, value in headers.items() if not _names_an_account(name)]
        vendor = cloud.cloud_of(self._url, access)
        if vendor == "aws":
            signer, keys = await asyncio.to_thread(cloud.aws_signer, self._url, access.aws_region)
            return SignIn(headers, (*secrets, *keys), signer), _AWS_KEPT_S
        if vendor == "google":
            google, lifetime_s = await asyncio.to_thread(cloud.google_headers)
            headers |= google
        elif access.oauth:
            token, lifetime_s = await self._oauth_token(access.oauth)
            headers["Authorization"] = f"Bearer {token}"
        elif token := _SCHEME.sub("", _secret(access.token_env, access.token_file)):
            headers["Authorization"] = f"Bearer {token}"
        if "Authorization" in headers:
            secrets.append(headers["Authorization"])
        return SignIn(headers, tuple(secrets)), lifetime_s * _LIFETIME_FRACTION

    async def _oauth_token(self, oauth: OAuth) -> tuple[str, float]:
        """Return an OAuth2 client-credentials token, and its life in seconds."""
        secret = _secret(oauth.client_secret_env, oauth.client_secret_file)
        form = {"grant_type": "client_credentials"}
        if oauth.scopes:
            form["scope"] = " ".join(oauth.scopes)
        if oauth.audience:
            form["audience"] = oauth.audience
        pair = f"{quote(oauth.client_id, safe='')}:{quote(secret, safe='')}"
        basic = {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        service = f"the token service at {oauth.token_url}"
        try:
            async with asyncio.timeout(_TOKEN_TIMEOUT_S):
                status, body = await self._post(oauth.token_url, form, basic)
                if status in (400, 401):  # RFC 6749 allows two places for the secret
                    form |= {"client_id": oauth.client_id, "client_secret": secret}
                    status, body = await self._post(oauth.token_url, form, {})
        except ValueError:
            raise _unusable(f"{service} has a malformed address; check token_url") from None
        except (aiohttp.ClientError, OSError):
            raise Throttled("credentials", f"{service} cannot be reached") from None
        if status == 429 or status >= 500:
            raise Throttled("credentials", f"{service} answered HTTP {status}")
        if status != 200:
            advice = "check token_url, client_id, the secret and scopes"
            raise _unusable(f"{service} answered HTTP {status}; {advice}")
        try:
            reply = json.loads(body)
            lifetime_s = float(reply.get("expires_in") or math.inf)
            return _checked(reply["access_token"], f"the token from {service}"), lifetime_s
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise _unusable(f"{service} gave no access_token; check token_url") from None

    async def _post(
        self, url: str, form: dict[str, str], headers: dict[str, str]
    ) -> tuple[int, bytes]:
        trust = tls_context(self._access)
        trust.load_default_certs()  # a private agent may well use a public token service
        async with self._session.post(
            url,
            data=form,
            headers=headers | {"Accept": "application/json"},
            ssl=trust,
            proxy=proxy_for(url),
            allow_redirects=False,
        ) as response:
            return response.status, await read_up_to(response, _TOKEN_REPLY_BYTES)


def _unusable(message: str) -> PermanentError:
    return PermanentError("credentials", message)


def _secret(variable: str | None, path: str | None) -> str:
    if variable:
        return _from_environment(variable)
    return _from_file(path) if path else ""


def _from_environment(variable: str) -> str:
    source = f"the environment variable {variable}"
    if variable not in os.environ:
        raise _unusable(f"{source} is not set; set it where Routebook runs")
    return _checked(os.environ[variable], source)


def _from_file(path: str) -> str:
    source = f"the secret file {path}"
    if names_own_secret(path):
        raise _unusable(f"{source} {REFUSAL}")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unusable(
            f"{source} cannot be read ({error.strerror}); put it where Routebook runs"
        ) from None
    except UnicodeDecodeError:
        raise _unusable(f"{source} is not UTF-8 text; save it as UTF-8") from None
    return _checked(text, source)


def _checked(secret: str, source: str) -> str:
    secret = secret.strip()
    if not secret:
        raise _unusable(f"{source} is empty; put the secret in it")
    if holds_own_secret(secret):
        raise _unusable(f"{source} {REFUSAL}")
    if not (secret.isascii() and secret.isprintable()):
        raise _unusable(f"{source} must hold the secret alone, as one line of ASCII")
    return secret
