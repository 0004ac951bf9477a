"""Separates what the sender of an e-mail asks from its greeting, signature and quoted thread."""

import re

MAX_EMAIL_CHARS = 6_000

_QUOTED_THREAD = re.compile(
    r"""^[ \t]*(?:
        -{2,}\ ?(?:original|forwarded|ursprüngliche|message\ d|mensaje\ orig).*
      | begin\ forwarded\ message.*
      | (?:on|am|le|el)\ .{5,200}(?:\n.{0,100})?\b(?:wrote|schrieb.{0,100}|écrit|escribió)\ ?:
      | (?:from|von|de):\ .*\n\s*(?:sent|date|to|gesendet|envoyé|enviado)\ ?:.*
    )[ \t]*$""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_HEADER = re.compile(r"(?:from|to|cc|date|sent): |subject: *(?:re|aw):", re.IGNORECASE)
_SUBJECT = re.compile(r"^subject: *(?:fwd?: *)*", re.IGNORECASE)
_SIGN_OFF = re.compile(
    r"""(?:
        (?:(?:with\ )?(?:kind(?:est)?|best|warm(?:est)?|thanks\ (?:and|&))\ )?(?:regards|wishes)
      | (?:yours\ )?(?:sincerely|faithfully|truly) | yours | (?:all\ the\ )?best | cheers | br | ta
      | (?:many\ )?thanks?(?:\ you)?(?:\ (?:again|in\ advance|a\ lot|so\ much|very\ much))?
      | (?:mit\ )?(?:\w+\ )?grü(?:ß|ss)en? | (?:bien\ )?cordialement | (?:un\ )?saludos?
      | atentamente | gracias | (?:cordiali\ )?saluti | met\ vriendelijke\ groet(?:en)?
    )(?:[,.!]\ ?(?-i:[A-Z][\w.]*+\ ?){0,3})?""",
    re.IGNORECASE | re.VERBOSE,
)
_FOOTER = re.compile(
    r"""[-_=]{2,}$ | sent\ from\ (?:my|outlook|mail) | get\ outlook\ for
      | (?:disclaimer|confidential(?:ity)?(?:\ notice)?):
      | (?:this|the\ \w+\ (?:\w+\ )?(?:in|of)\ this)\ (?:e-?mail|message|communication)\b.{0,80}
        \b(?:confidential|intended\ (?:only|solely|for\ the)|privileged)""",
    re.IGNORECASE | re.VERBOSE,
)
_POSTSCRIPT = re.compile(r"p\.?s\b", re.IGNORECASE)
_GREETING = re.compile(
    r"""^(?:
        (?:dear|hi|hello|hey|good\ (?:morning|afternoon|evening)|to\ whom)(?:\ [\w.]+){0,3}[,!.:]\s*
      | (?:i\ )?hope\ (?:you(?:\ are|['\u2019]re)|all\ is|this\ (?:\w+\ )?finds\ you)
        \ (?:\w+\ )?well[,!.]\s*
    )+""",
    re.IGNORECASE | re.VERBOSE,
)
_NAME_WORDS = 5  # a longer line after "Thanks," goes on with the message


def message_of(text: str) -> str:
    """Return the sender's own sentences, or the text itself if that would leave nothing."""
    if len(text) > MAX_EMAIL_CHARS:  # mostly a long thread, which is cut at its start
        quoted = _QUOTED_THREAD.search(text[:MAX_EMAIL_CHARS].replace("\r", " "), 1)
        return message_of(text[: quoted.start()]) if quoted else text
    own = text.replace("\r\n", "\n").strip()
    if "\n" not in own:
        return _GREETING.sub("", own) or text
    if quoted := _QUOTED_THREAD.search(own, 1):
        own = own[: quoted.start()]
    lines = [line for line in map(str.strip, own.split("\n")) if line and line[0] != ">"]
    kept: list[str] = []
    has_body = False
    for at, line in enumerate(lines):
        if has_body and _ends_the_message(line, lines[at + 1] if at + 1 < len(lines) else ""):
            kept += filter(_POSTSCRIPT.match, lines[at:])
            break
        if not has_body and _SUBJECT.match(line) and not _HEADER.match(line):
            kept.append(_SUBJECT.sub("", line))
        elif has_body or not _HEADER.match(line):
            kept.append(line := _GREETING.sub("", line))
            has_body = has_body or bool(line and not _SIGN_OFF.fullmatch(line))
    return "\n".join(kept).strip() or text


def _ends_the_message(line: str, following: str) -> bool:
    is_name = len(following.partition("|")[0].split()) <= _NAME_WORDS and following[-1:] != "?"
    return bool(_FOOTER.match(line) or (is_name and _SIGN_OFF.fullmatch(line)))
