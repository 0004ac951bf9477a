"""uvicorn as one task among others."""

from contextlib import AbstractContextManager, nullcontext

import uvicorn


class EmbeddedServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Signals are for the program around it."""
        return nullcontext()
