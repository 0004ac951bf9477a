"""Lists the agents that a decision left out, each with its reason."""

from collections.abc import Collection, Mapping
from operator import itemgetter

from routebook.routing.discover import Pool, Rejection
from routebook.schemas.choices import Reason

Rejections = tuple[tuple[Rejection, ...], tuple[tuple[Reason, int], ...]]  # the nearest; counts


def list_rejections(
    pool: Pool,
    entered: Collection[str],
    dropped: list[Rejection],
    fits: Mapping[str, int],
    why: Reason,
) -> Rejections:
    """Return the nearest rejected agents, and how many were rejected for each reason.

    `entered` were candidates, and `dropped` are those of them that lost their place. The rest of
    the pool is out for the reason `why`.
    """
    counts, barred = pool.counts.copy(), pool.rejected
    for _, reason in dropped:
        counts[reason] = counts.get(reason, 0) + 1
    entered_members = len(entered)
    if entered_members <= len(dropped) + 1:
        for name in set(entered) - pool.members:  # a fallback whose card is unread
            barred = [rejection for rejection in barred if rejection[0] != name]
            entered_members -= 1
            counts["no_card"] -= 1
    nearest = barred
    if left_out := len(pool.names) - entered_members:
        counts[why] = left_out
        near = [(name, why) for name in fits if name not in entered]
        first = pool.names[: pool.listed + entered_members]
        far = [(name, why) for name in first if name not in entered and name not in fits]
        nearest = [*near, *barred, *far]
    listed = (dropped + nearest)[: pool.listed]
    return tuple(listed), tuple(sorted(filter(itemgetter(1), counts.items())))
