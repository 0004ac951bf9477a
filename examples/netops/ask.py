"""Sends a network team's requests at once, then recomputes every decision from the log."""

import asyncio

import routebook

REQUESTS = [
    "Check connectivity between the app server and the database",
    "DNS resolution fails for db.example.com",
    "The reporting host cannot connect to port 5432",
    "Users in Frankfurt complain of a slow connection",
    "Set up traffic mirroring on the image server",
    "Create a flow monitor for the production VPC",
    "Fix retransmission issues for ExampleCorp",
]


async def main() -> None:
    async with routebook.connect() as book:
        results = await asyncio.gather(*map(book.ask, REQUESTS))
        for request, result in zip(REQUESTS, results, strict=True):
            print(f"{result.agent or result.status:<13} {request}")
        print(f"\nThe last answer, word for word:\n{results[-1].text}\n")

        report = await book.replay()
        print(f"Recomputed {report.checked} decisions; {report.matched} matched.")


if __name__ == "__main__":
    asyncio.run(main())
