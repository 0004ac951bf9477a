"""Stated limits. Input past one is refused."""

KIB = 1024
MIB = 1024 * KIB

ID_CHARS = 200
NAME_CHARS = 100  # of an agent or a route
NAMES_PER_TASK = 64  # required skills, preferred skills and reasoning modes, each
NESTING = 64
MESSAGE_BYTES = MIB - 4 * KIB  # NATS counts headers against its default payload limit of 1 MiB
TASK_BYTES = MIB  # with its headers, however much the server would carry
RESULT_BYTES = 128 * MIB
CARD_BYTES = 512 * KIB  # an agent's registration must fit in one log message
REQUEST_BYTES = 64 * MIB  # a control request or reply, over all its parts
AGENTS = 10_000
ROUTES = 1_000
STRATEGY_CANDIDATES = 100  # offered to a strategy, and ranked by it
WORDS_CHARS = 2_000  # of an LLM's or a strategy's reasoning
