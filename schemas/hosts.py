"""Host names and addresses, for the servers that Routebook runs and the agents that it calls."""

import ipaddress

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def dial_address(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    return join_host({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port)
