"""The page that says where a text would go."""

import msgspec
from starlette.requests import Request

from routebook.replay.attempts import ExplainedAttempt, Rejection
from routebook.routing.decisions import REASONS
from routebook.schemas.control import Preview, Previewed
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.services.web.console.page import Backend, Values, form_of

_PREVIEW_TIMEOUT_S = 30


async def try_text(backend: Backend, request: Request, values: Values) -> None:
    """Preview a text. It is posted, so that it stays out of the browser's history."""
    form = await form_of(request)
    text, route = form.get("text", "").replace("\r\n", "\n"), form.get("route", "").strip()
    values.update(text=text, route=route, routes=sorted(backend.state.registry.routes))
    if request.method == "POST":
        preview = Preview(msgspec.Raw(msgspec.json.encode({"text": text})), route or DEFAULT_ROUTE)
        previewed = await backend.ask("preview", preview, Previewed, _PREVIEW_TIMEOUT_S)
        values.update(previewed=previewed, attempt=_as_attempt(previewed))


def _as_attempt(previewed: Previewed) -> ExplainedAttempt:
    fits, counts = previewed.text_fits, previewed.decision.rejected_counts
    rejected = previewed.rejected.items()
    return ExplainedAttempt(
        decision=previewed.decision,
        differences=[],
        weights=previewed.weights,
        text_fits=fits,
        rejections=[Rejection(name, why, REASONS[why], fits.get(name)) for name, why in rejected],
        unlisted_rejections=sum(counts.values()) - len(rejected),
    )
