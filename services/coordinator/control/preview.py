"""The answer to `preview`: where a task would go now. Nothing is logged, and nobody is asked."""

from routebook.routing import preview as previews
from routebook.routing.requests import request_of
from routebook.routing.state import State
from routebook.schemas import limits
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Preview, Previewed
from routebook.schemas.errors import InvalidInput, Refused
from routebook.schemas.tasks import parse_task, text_of
from routebook.services.coordinator.inputs.matchers import Matchers, Unmatched
from routebook.store.keys import Keys


async def preview(state: State, keys: Keys, matchers: Matchers, asked: Preview) -> Previewed:
    if len(asked.task) > limits.MESSAGE_BYTES:
        raise InvalidInput(f"the task is over the limit of {limits.MESSAGE_BYTES:,} bytes")
    task, match, registry = parse_task(bytes(asked.task)), None, None
    conversation = task.conversation and keys.conversation(task.conversation)
    while True:
        if state.registry is not registry:  # at first, and if a revision came meanwhile
            registry, match = state.registry, None
        previews.check_route(registry, asked.route)
        request = request_of(task, asked.route, registry, conversation)
        outcome = previews.preview(state, task.id or "", request, now_ms(), match)
        if isinstance(outcome, Previewed):
            return outcome
        await matchers.prepare(state)
        [found] = await matchers.match([text_of(task)], [outcome.allowed])
        if found is Unmatched.FAILED:
            raise Refused("the matcher failed on this text")
        if found is Unmatched.LATER:
            await matchers.changed()
        else:
            match = found
