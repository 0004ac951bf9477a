"""Signs in to AWS and Google with the vendors' own libraries and their default credentials.

The functions that find credentials block, so call them in a thread.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from routebook.agents.errors import PermanentError, Throttled
from routebook.schemas.agents import Access

RequestSigner = Callable[[str, str, bytes], dict[str, str]]  # (method, URL, body) -> headers

_AGENTCORE_SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
_AGENTCORE = re.compile(r"bedrock-agentcore(-fips)?\.[a-z0-9-]+\.amazonaws\.com(\.cn)?").fullmatch
_VERTEX = re.compile(r"([a-z0-9-]+-)?aiplatform\.googleapis\.com").fullmatch
_AWS_REGION = re.compile(r"\.([a-z]{2}(?:-[a-z]+)+-\d+)\.(?:amazonaws\.com|on\.aws)").search
_AWS_SERVICES = {".execute-api.": "execute-api", ".lambda-url.": "lambda"}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def cloud_of(url: str, access: Access) -> str | None:
    """Return the configured cloud, or the one that the host belongs to if no sign-in is set."""
    headers = [name.lower() for name, _ in access.headers_env + access.headers_file]
    signs_in = access.token_env or access.token_file or access.oauth or "authorization" in headers
    if access.cloud or signs_in:
        return access.cloud
    return "aws" if _AGENTCORE(_host(url)) else "google" if _VERTEX(_host(url)) else None


def default_session_header(url: str) -> str | None:
    return _AGENTCORE_SESSION_HEADER if _AGENTCORE(_host(url)) else None


def aws_signer(url: str, region: str | None) -> tuple[RequestSigner, list[str]]:
    """Return a SigV4 signer with the credentials of the moment, and the secrets among them."""
    try:
        import botocore.session
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError, ConnectionError
    except ImportError:
        raise _needs_extra("aws") from None
    host = _host(url)
    try:
        session = botocore.session.Session()
        in_host = _AWS_REGION(host)
        region = region or (in_host[1] if in_host else session.get_config_variable("region"))
        found = session.get_credentials()
        keys = found and found.get_frozen_credentials()
    except ConnectionError:
        raise Throttled("credentials", "AWS's sign-in service cannot be reached") from None
    except (BotoCoreError, ClientError) as error:
        raise PermanentError("credentials", f"signing in to AWS failed: {error}") from None
    if not keys:
        raise PermanentError(
            "credentials", "there are no AWS credentials; set AWS_PROFILE, or give this host a role"
        )
    if not region:
        raise PermanentError("credentials", "the AWS region is not known; set aws_region")
    service = next(
        (s for marker, s in _AWS_SERVICES.items() if marker in host), "bedrock-agentcore"
    )
    auth = SigV4Auth(keys, service, region)

    def sign(method: str, url: str, body: bytes) -> dict[str, str]:
        request = AWSRequest(method, url, data=body)
        auth.add_auth(request)
        return dict(request.headers.items())

    return sign, [secret for secret in (keys.secret_key, keys.token) if secret]


def google_headers() -> tuple[dict[str, str], float]:
    """Return the headers for Google's default credentials, and their life in seconds."""
    try:
        import google.auth
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request
    except ImportError:
        raise _needs_extra("google") from None
    try:
        found: Any = google.auth.default(scopes=[_GOOGLE_SCOPE])[0]
        found.refresh(Request())
    except GoogleAuthError as error:
        if isinstance(error, TransportError) or error.retryable:
            raise Throttled("credentials", "Google's token service cannot be reached") from None
        raise PermanentError(
            "credentials",
            f"signing in to Google failed ({type(error).__name__}); set "
            "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
        ) from None
    headers = {"Authorization": f"Bearer {found.token}"}
    if found.quota_project_id:
        headers["X-Goog-User-Project"] = found.quota_project_id
    now = datetime.now(UTC).replace(tzinfo=None)  # google-auth's times are UTC, with no zone
    return headers, (found.expiry - now).total_seconds() if found.expiry else 3600


def _host(url: str) -> str:
    return urlsplit(url).hostname or ""


def _needs_extra(extra: str) -> PermanentError:
    return PermanentError(
        "credentials", f'signing in to this host needs the extra {extra}: pip install ".[{extra}]"'
    )
