"""Routes tasks to AI agents, with decisions that an outsider can recompute.

Start with `routebook.Router`, or with `routebook.connect` for a running service.
 Only the names in `__all__` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from routebook.agents.serve import AgentServer, serve
    from routebook.client.asynchronous import Client
    from routebook.client.blocking import BlockingClient
    from routebook.client.connecting import connect
    from routebook.client.router import Router
    from routebook.client.strategy import AgentCandidate, CoordinatorStrategy
    from routebook.client.strategy_server import StrategyServer
    from routebook.schemas.errors import (
        DamagedLog,
        IdConflict,
        InvalidConfig,
        InvalidInput,
        NotFound,
        Refused,
        RoutebookError,
        TimedOut,
        Unreachable,
    )
    from routebook.schemas.messages import Decision, Progress, Result, Task

__all__ = [
    "AgentCandidate",
    "AgentServer",
    "BlockingClient",
    "Client",
    "CoordinatorStrategy",
    "DamagedLog",
    "Decision",
    "IdConflict",
    "InvalidConfig",
    "InvalidInput",
    "NotFound",
    "Progress",
    "Refused",
    "Result",
    "RoutebookError",
    "Router",
    "StrategyServer",
    "Task",
    "TimedOut",
    "Unreachable",
    "connect",
    "serve",
]

# Every command imports this package, so a name is loaded only when it is used.
_MODULES = {
    **dict.fromkeys(__all__, "schemas.errors"),
    **dict.fromkeys(("Decision", "Progress", "Result", "Task"), "schemas.messages"),
    **dict.fromkeys(("AgentCandidate", "CoordinatorStrategy"), "client.strategy"),
    **dict.fromkeys(("AgentServer", "serve"), "agents.serve"),
    "Router": "client.router",
    "StrategyServer": "client.strategy_server",
    "BlockingClient": "client.blocking",
    "Client": "client.asynchronous",
    "connect": "client.connecting",
}

if not TYPE_CHECKING:  # so that a type checker still reports a mistyped name

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'routebook' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"routebook.{_MODULES[name]}"), name)
        return value

    def __dir__():
        return __all__
