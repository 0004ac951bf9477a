"""TLS to an agent: the context for its certificates, and what to do about a failed handshake."""

import ssl

from routebook.agents.errors import PermanentError
from routebook.schemas.agents import Access


def tls_context(access: Access) -> ssl.SSLContext:
    """Build a context that trusts only `ca_file`, if set, and sends any client certificate."""
    try:
        context = ssl.create_default_context(cafile=access.ca_file)
    except OSError as error:
        raise PermanentError(
            "credentials",
            f"ca_file {access.ca_file} cannot be used ({error.strerror}); name a PEM certificate, "
            "in UTF-8 and with its lines as they were issued",
        ) from None
    if access.client_cert:
        try:
            # Without a password of ours, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(access.client_cert, access.client_key, password="")
        except OSError as error:
            key = f" with client_key {access.client_key}" if access.client_key else ""
            raise PermanentError(
                "credentials",
                f"client_cert {access.client_cert} cannot be used{key} ({error.strerror}); name a "
                "PEM certificate, in UTF-8 and with its lines as they were issued, and put its "
                "unencrypted key in the same file or in client_key",
            ) from None
    return context


def tls_advice(error: BaseException) -> str | None:
    """Say what to do about the TLS failure behind an error, if there is one."""
    failure = _tls_failure(error)
    if isinstance(failure, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({failure.verify_message.rstrip('.')}); "
            "check the host name, and set ca_file if it comes from a private CA"
        )
    if wants_certificate(error):
        return "it wants a client certificate that it trusts; set client_cert and client_key"
    # An early end of the handshake has no reason, or this one: the agent went away.
    reason = getattr(failure, "reason", None)
    if not reason or "EOF" in reason:
        return None
    return f"the TLS handshake failed ({reason}); if the agent serves plain HTTP, use http://"


def wants_certificate(error: BaseException) -> bool:
    reason = getattr(_tls_failure(error), "reason", None) or ""
    return "ALERT" in reason and any(word in reason for word in ("CERTIFICATE", "UNKNOWN_CA"))


def _tls_failure(error: BaseException | None) -> ssl.SSLError | None:
    """Return the innermost TLS error, since aiohttp's own have no details."""
    found = None
    while error:
        found = error if isinstance(error, ssl.SSLError) else found
        error = error.__cause__ or error.__context__
    return found
