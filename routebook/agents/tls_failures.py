"""What a failed TLS handshake with an agent means, and how to mend it."""

import ssl


def tls_trouble(error: BaseException) -> str | None:
    """What to do about the TLS failure behind an error, if there is one."""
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
    """The innermost, since aiohttp's wrappers are TLS errors that have no details."""
    found = None
    while error:
        found = error if isinstance(error, ssl.SSLError) else found
        error = error.__cause__ or error.__context__
    return found
