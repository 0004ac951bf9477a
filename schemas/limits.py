"""Stated limits. Input past one is refused."""

from routebook.schemas.clock import DAY_MS

KIB = 1024
MIB = 1024 * KIB

ID_CHARS = 200
NAME_CHARS = 100  # of an agent or a route
LABEL_CHARS = 500  # of a skill's id, a uri or a model's name
URL_CHARS = 4_096
NAMES_PER_TASK = 64  # required skills, preferred skills and reasoning modes, each
NESTING = 64
MESSAGE_BYTES = MIB - 4 * KIB  # NATS counts headers against its default payload limit of 1 MiB
TASK_BYTES = MIB  # with its headers, however much the server would carry
RESULT_BYTES = 128 * MIB
ANSWERS_BYTES = 128 * MIB  # of all answers that a dispatcher holds; past it, large ones take turns
CARD_BYTES = 512 * KIB  # an agent's registration must fit in one log message
SETTINGS_BYTES = 448 * KIB  # of a route, or of an agent without its card
ENDPOINT_BYTES = 64 * KIB  # an agent's addresses and the names of its secrets
REQUEST_BYTES = 64 * MIB  # a control request or reply, over all its parts
AGENTS = 10_000
ROUTES = 1_000
LONGEST_MS = 36_500 * DAY_MS  # of any configured duration
EARLIER_AGENTS = 8  # whose context and open question a conversation remembers
CHILDREN = 8  # of one split task
RECENT_TURNS = 4  # of a conversation, shown to the LLM
HANDOFF_TURNS = 20  # the most that a route may give a conversation's new agent
HANDOFF_CHARS = 4_000  # of each such turn's text, and of its reply
OPEN_TURNS = 100_000  # of one conversation
TAUGHT_EXAMPLES = 10_000  # from feedback and reviewers
LLM_EXAMPLES = 20_000  # the fold applies this, so another value needs a new rules version
IMPORTED_EXAMPLES = 200_000
IMPORTS = 1_000
EXAMPLE_CHARS = 2_000  # the rest of a longer text is not kept
DISPATCHER_CAPACITY = 25_000  # so that the tickets to cancel fit in one message
AWAITING_ADVICE = 100_000  # tasks of one route that wait for its strategy or its LLM
LLM_CANDIDATES = 20  # shown to the LLM for a task that the router is unsure about
STRATEGY_CANDIDATES = 100  # offered to a strategy, and ranked by it
WORDS_CHARS = 2_000  # of an LLM's or a strategy's reasoning
