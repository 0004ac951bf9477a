"""An agent as the log records it: the operator's settings, and the card that the agent showed."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from routebook.schemas.clock import HOUR_MS
from routebook.schemas.config_values import (
    INLINE,
    NOT_IN_FILE,
    Duration,
    File,
    Fraction,
    Header,
    Key,
    Label,
    Name,
    Url,
    Variable,
)
from routebook.schemas.examples import ExampleSet
from routebook.schemas.strict import Strict

Grade = Literal["low", "medium", "high"]


class Skill(Strict, frozen=True, omit_defaults=True):
    id: Label
    name: str = ""
    description: str = ""
    tags: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()


class Interface(Strict, frozen=True, omit_defaults=True):
    """One way to call an agent, as its card advertises it."""

    url: Url
    binding: Literal["JSONRPC", "HTTP+JSON"]
    version: Literal["0.3", "1.0"]  # 0.2 counts as 0.3
    tenant: Label = ""


class Card(Strict, frozen=True, omit_defaults=True):
    """The parts of an A2A agent card that Routebook uses, whatever version it was written in."""

    name: str = ""
    description: str = ""
    skills: tuple[Skill, ...] = ()
    interfaces: tuple[Interface, ...] = ()
    streaming: bool = False
    input_modes: tuple[Label, ...] = ()  # media types, of the card and its skills; empty: any
    required_extensions: tuple[Label, ...] = ()


class OAuth(Strict, frozen=True, omit_defaults=True):
    token_url: Url
    client_id: Label
    client_secret_env: Variable | None = None
    client_secret_file: File | None = None
    scopes: tuple[Label, ...] = ()
    audience: Label | None = None

    def mistake(self) -> str | None:
        if bool(self.client_secret_env) == bool(self.client_secret_file):
            return "needs one of client_secret_env and client_secret_file"
        return None


class Access(Strict, frozen=True, omit_defaults=True):
    """Where an agent's credentials are found. It holds the names of secrets, never their values."""

    token_env: Variable | None = None
    token_file: File | None = None
    headers_env: tuple[tuple[Header, Variable], ...] = ()
    headers_file: tuple[tuple[Header, File], ...] = ()
    oauth: OAuth | None = None
    cloud: Literal["aws", "google"] | None = None  # sign in with that vendor's default credentials
    aws_region: Name | None = None
    ca_file: File | None = None
    client_cert: File | None = None
    client_key: File | None = None

    def mistake(self) -> str | None:
        keys = ("token_env", "token_file", "oauth", "cloud")
        tokens = [key for key in keys if getattr(self, key)]
        if len(tokens) > 1:
            return f"has both {tokens[0]} and {tokens[1]}; keep one"
        if self.client_key and not self.client_cert:
            return "has client_key without client_cert; add the certificate"
        return None


class Endpoint(Strict, frozen=True):
    """All that a dispatcher needs to know of an agent."""

    url: str
    access: Access = Access()
    interfaces: tuple[Interface, ...] = ()
    streaming: bool = False
    idempotent: bool = False
    timeout_ms: int = HOUR_MS
    session_header: str | None = None


# Every field is written out, so that a later change of a default cannot change an old log.
class Agent(Strict, frozen=True, kw_only=True):
    name: Annotated[str, NOT_IN_FILE]
    uri: Label
    url: Url
    card: Annotated[Card | None, NOT_IN_FILE] = None  # None until the agent has been reached
    card_file: Annotated[File | None, Key("card")] = None  # read in place of the agent's own card
    card_url: Url | None = None
    card_key: File | None = None  # the public key that must have signed the card
    description: str | None = None  # replaces the card's
    skills: tuple[Label, ...] = ()
    ignore_skills: tuple[Label, ...] = ()  # ids or names of skills on the card
    examples: tuple[str, ...] = ()  # since format 2, the log has only their digest
    examples_digest: Annotated[str | None, NOT_IN_FILE] = None
    cost_class: Grade = "medium"
    latency_class: Grade = "medium"
    trust_domain: Name | None = None
    reasoning_modes: tuple[Name, ...] = ()
    concurrency: Annotated[int, Meta(ge=1, le=1_000_000)] = 16
    timeout_ms: Duration = HOUR_MS
    idempotent: bool = False
    approval: bool = False  # every task for it waits for a reviewer
    share: Fraction | None = None  # its part of the tasks that equal agents could take
    streaming: bool | None = None  # None: as the card says
    session_header: Header | None = None  # carries the A2A context id
    access: Annotated[Access, INLINE] = Access()

    def mistake(self) -> str | None:
        if self.card_file and (self.card_url or self.card_key):
            return "has card, which is read in place of a fetched card; drop card_url and card_key"
        return None

    @property
    def effective_card(self) -> Card:
        """The card as routing reads it: with the configured description and no ignored skill."""
        card = self.card or Card()
        if self.description is not None:
            card = replace(card, description=self.description)
        if ignored := {name.casefold() for name in self.ignore_skills}:
            kept = (s for s in card.skills if not ignored & {s.id.casefold(), s.name.casefold()})
            card = replace(card, skills=tuple(kept))
        return card

    @property
    def all_skills(self) -> tuple[Skill, ...]:
        """The card's skills, then those that only the configuration names."""
        listed = self.effective_card.skills
        ids = {skill.id.casefold() for skill in listed}
        return listed + tuple(Skill(name) for name in self.skills if name.casefold() not in ids)

    @property
    def examples_id(self) -> str | None:
        """The digest of the configured examples, whether or not their text is here."""
        if self.examples_digest or not self.examples:
            return self.examples_digest
        return ExampleSet(self.examples).digest()

    def without_text(self) -> "Agent":
        """Return the agent as the log records it, with a digest in place of its examples."""
        if not self.examples:
            return self
        return replace(self, examples=(), examples_digest=ExampleSet(self.examples).digest())

    @property
    def profile(self) -> tuple[object, ...]:
        """What the agent says that it does. Agents with equal profiles are copies of one card."""
        card = self.effective_card
        return card.name or self.name, card.description, self.all_skills, self.examples_id

    @property
    def endpoint(self) -> Endpoint:
        card = self.card or Card()
        return Endpoint(
            self.url,
            self.access,
            card.interfaces,
            card.streaming if self.streaming is None else self.streaming,
            self.idempotent,
            self.timeout_ms,
            self.session_header,
        )


def default_uri(name: str) -> str:
    return f"routebook://{name}"
