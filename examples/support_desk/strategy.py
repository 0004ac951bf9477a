"""A rule that no card could state: a customer in arrears talks to billing, if billing can help."""

import routebook


class OverdueToBilling(routebook.CoordinatorStrategy):
    # `discover` and `score` are left out, so they are the built-in ones.
    async def decide(self, task, top_candidates, threshold, tiebreaker_model, context):
        for candidate in top_candidates:
            if candidate.name == "billing" and context.get("overdue"):
                return routebook.Decision(
                    selected_uri=candidate.uri,
                    reasoning="The customer has an overdue invoice, and billing can help.",
                    confidence=0.9,
                )
        return await super().decide(task, top_candidates, threshold, tiebreaker_model, context)


if __name__ == "__main__":
    server = routebook.StrategyServer()
    server.register("overdue-to-billing", OverdueToBilling())
    server.run()
