"""Sends the desk some tickets, and prints where each went and why."""

import asyncio

import routebook

TICKETS = [
    ("default", "I was charged twice for March", None),
    ("default", "The app crashes when I upload a photo", None),
    ("default", "What are your opening hours?", None),
    ("default", "My account has been locked since Monday", None),
    ("customers", "My account has been locked since Monday", {"overdue": True}),
    ("default", "Recommend a wine for grilled salmon", None),
    ("customers", "Recommend a wine for grilled salmon", None),
]


async def main() -> None:
    async with routebook.connect() as book:
        for route, text, context in TICKETS:
            result = await book.ask(text, route=route, context=context)
            decision = await anext(
                decision
                async for decision in book.decisions(since=result.received_at)
                if decision.task_id == result.task_id
            )
            print(f"{result.agent or result.status:<11} {decision.method:<18} {text}")
            print(f"    {decision.reasoning}")


if __name__ == "__main__":
    asyncio.run(main())
