"""Calls an agent through `AgentClient` alone, with no dispatcher."""

import uuid

from routebook.agents.answers import AgentAnswer
from routebook.agents.cards import CardFetcher
from routebook.agents.dialects import OutgoingMessage
from routebook.schemas.agents import Access, Agent


def at(url, access=None, **settings):
    return Agent(name="agent", uri="", url=url, access=access or Access(), **settings)


async def card_at(url, access=None, **settings):
    async with CardFetcher() as fetcher:
        return await fetcher.fetch(at(url, access, **settings))


async def send(client, text="ping", *, context_id="c", may_send=lambda: True, answer=None):
    async def heard():
        answer.updates.clear()

    answer = answer or AgentAnswer(uuid.uuid4().hex)
    message = OutgoingMessage(answer.message_id, context_id, [{"text": text}])
    await client.for_context(context_id).send(message, answer, heard, may_send)
    return answer
