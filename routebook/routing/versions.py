"""How each version of the rules behaves. This is the only place that looks at the version number.

A revision names its rules version, and its decisions replay under that version for ever. To change
what `decide` or the fold does, add a field here that is false for the released versions,
list the new version below, and raise `RULES_VERSION`.
"""

from msgspec import Struct

from routebook.schemas.upgrades import NewerFormat


class Behavior(Struct, frozen=True):
    """Each field is a rule that came after version 1."""

    strategy_sees_every_task: bool = False  # pinned tasks and later turns too
    asks_when_unsure: bool = False  # confidence is a probability, and a low one has effects
    feedback_counts_once: bool = False  # against the agent, however often a task is corrected
    heeds_input_modes: bool = False  # an agent that takes the task's files comes first
    equal_agents_share_load: bool = False  # whatever their success rates; see sharing.py


_BEHAVIORS = {
    1: Behavior(),
    2: Behavior(
        strategy_sees_every_task=True,
        asks_when_unsure=True,
        feedback_counts_once=True,
        heeds_input_modes=True,
        equal_agents_share_load=True,
    ),
}


def behavior_of(version: int) -> Behavior:
    """Return a version's behavior, or raise `NewerFormat` if this Routebook does not know it."""
    if version not in _BEHAVIORS:
        raise NewerFormat(f"rules version {version}")
    return _BEHAVIORS[version]
