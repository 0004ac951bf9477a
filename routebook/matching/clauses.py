"""Finds where a text may be cut between two requests, and the clauses that ask for nothing."""

import re
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

_FLAGS = re.IGNORECASE | re.VERBOSE
_NEW_SUBJECT = r"""(?:
    also | plus | next | additionally | meanwhile | separately | secondly | lastly | finally
  | furthermore | moreover | besides | btw | by\ the\ way | on\ top\ of\ that | in\ addition
  | (?:one\ more|another)\ thing | p\.?s\.?(?=[:\s]) | außerdem | además
  | (?:while|when|once)\ (?:you|that)(?:['\u2019](?:re|s)|\ are|\ is)\ (?:at\ it|done)
)(?!\w)"""
_CONNECTIVE = rf"""(?:{_NEW_SUBJECT} | (?:
    and | then | but | afterwards? | oh | as\ well\ as | (?:after|before)\ that | und | et | y
)\b)"""
_BULLET = r"(?:[-*\u2022\u2013]|\(?[a-z]\)|\d\d?[.)])[ \t]+"
_JOINT = re.compile(
    r"(?=[^\w'])"  # fails fast inside a word
    rf"(?:[.?!;,:]?[ \t]{{0,3}}\n\s*(?:{_BULLET})?|[.?!;,:]\s+|[\u3002\uff1f\uff01]|\s(?=\0)"
    rf"|\s[-&+/\u2013\u2014]+\s|\s(?={_CONNECTIVE}))(?:(?:{_CONNECTIVE}|\0)[,:\s]*)*",
    _FLAGS,
)
_NUMBER = re.compile(r"(?<!\S)\(?(\d\d?)[.)](?=\s)")
_ABBREVIATION = re.compile(
    r"""\b(?:
        (?:mrs?|ms|prof|e\.g|i\.e|vs)\. | (?:no|nr|apt|ste|ref|acct|ext|approx)\.(?=\ \#?\d)
      | (?<=[.?!]\ )[a-z]\.  # an initial
    )""",
    _FLAGS,
)
# "Also the spare one" may only add to the request before it.
_ANNOUNCEMENT = re.compile(rf"\b{_NEW_SUBJECT}(?!\ (?:the|my|our|an?|for|to)\b)", _FLAGS)
_DETAIL = re.compile(r"(?:the|its)\ (?:number|reference|id|code)(?:\ is\b|\ was\b|:)", _FLAGS)
_SENTENCE_END = re.compile(r"[.?!\0\u3002\uff1f\uff01]|\n\s*" + _BULLET)
# The words before an "if" that only asks: "tell me if", "what do I do if".
_QUESTION = re.compile(
    r"""\b(
        know | tell\ me | check | see | find\ out | wondering
      | (?:what|how|will\ i)\ (?:do|does|can|should|would|will|happens|be|get)
        (?:\ (?!and\b|but\b|then\b|or\b)[\w']+){0,8}?
    )\ if\b(?!\ (?:so|not)\b)""",
    _FLAGS,
)
_CONDITION = re.compile(
    r"""\b(?:
        if(?!\ (?:possible|i\ may|you\ don['\u2019]?t\ mind|you\ (?:can|could|would)(?:[,.?!]|$)))
      | unless | otherwise | or\ else | in\ (?:(?:that|which)\ )?case | in\ the\ event
      | provid(?:ed|ing)\ that | (?:as|so)\ long\ as | on\ condition | assuming | depending\ on
      | (?:only|not)\ (?:when|once|after|until|then) | failing\ that | wenn | sonst | si | sinon
    )\b""",
    _FLAGS,
)
# These state a condition only where they open a clause.
_OPENING_CONDITION = re.compile(
    r"""(?:when(?:ever)? | once | after | before | until | as\ soon\ as | provided
      | should(?!\ i\b))
        \ (?:i|we|you|he|she|it|they|my|our|your|the|this|that)\b""",
    _FLAGS,
)
_IF = re.compile(r"(?:if|unless)\b", _FLAGS)
_REFERS_BACK = re.compile(
    r"\b(?:(?:if|unless)\ (?:so|not?|yes|it|that|they)|otherwise|(?:that|which)\ case)\b", _FLAGS
)
_LIST_START = re.compile(rf"(?::|,(?=\s*\n))\s+(?:\0|{_BULLET})")
_SEQUEL = re.compile(r"\b(?:then|and|after\ that|afterwards?)\b", _FLAGS)
_OPENING_WORDS = 4
_ASIDE = re.compile(
    r"""(?:^|(?<=[.,;:!?\n\u2013\u2014-]))\s*(?:no\ |and\ |but\ )?(?:
        not\ (?:the|an?|my|our|about|for)
      | (?:it|this|that)(?:\ is\ not|\ isn['\u2019]?t|['\u2019]?s\ not|\ was\ not|\ wasn['\u2019]?t)
        \ (?:about|an?|the|my|for|related\ to|(?=\w+(?<!ing)(?<!ed)\ ?[,;]))
      | (?:i|we)(?:['\u2019]?m|['\u2019]re|\ am|\ are)\ not
        \ (?:asking|calling|writing|looking|complaining|trying|reporting|here|after|interested)
      | (?:i|we)\ (?:do\ not|don['\u2019]?t|didn['\u2019]?t|did\ not)\ (?:need|want|mean)
      | (?:i|we)(?:['\u2019]?m|['\u2019]re|\ am|\ are)\ not\ \w+ing
        (?=[^.,;]{0,40}[.,;]\ (?:i\ )?(?:just|only))
      | (?:many\ )?thank(?:s|\ you)(?:\ \w+){0,2}\ for | sorry\ to
      | no\ need\ (?:for|to) | never\ ?mind | forget\ (?:about|the)
      | (?:(?:it|this)(?:\ has|\ is|['\u2019]s)\ )?nothing\ to\ do\ with
    )\b[^.,;:!?\n\u2013\u2014]{0,80}?(?=[.,;:!?\n\u2013\u2014]|\ -\ |\ but\ |\ i\ |$)""",
    _FLAGS,
)
_ASIDE_HINT = re.compile("no|n['\u2019]?t |never|forget|thank|sorry")  # much faster than the above


class Strength(IntEnum):
    """How surely a joint ends a request."""

    COMMA = 0
    AND = 1
    SENTENCE = 2
    LINE = 3
    NEW_SUBJECT = 4  # "also", or the next number of a list


class Joint(NamedTuple):
    """A run of punctuation, list markers and connectives between two clauses."""

    start: int
    end: int
    strength: Strength


def joints_of(text: str) -> list[Joint]:
    """Return the joints at which the text may be cut."""
    text = _masked(text)
    joints: list[Joint] = []
    for joint in _JOINT.finditer(text):
        # In "and I also need" or ". Can you also", the clause has begun at the joint before.
        is_adverb = joints and joint[0].strip().lower() == "also"
        if is_adverb and text.count(" ", joints[-1].end, joint.start()) < _OPENING_WORDS:
            joints[-1] = joints[-1]._replace(strength=Strength.NEW_SUBJECT)
        elif joint.end() < len(text):
            strength = _strength(text, joint)
            if strength == Strength.NEW_SUBJECT or not _DETAIL.match(text, joint.end()):
                joints.append(Joint(*joint.span(), strength))
    return _outside_conditions(text, joints)


def _masked(text: str) -> str:
    """Hide each dot that ends no sentence, and each "if" that only asks. Positions are kept.

    The numbers of a list become NULs.
    """
    text = _QUESTION.sub(r"\1 __", text)
    text = _ABBREVIATION.sub(lambda found: found[0].replace(".", "_"), text)
    expected = 1
    for number in _NUMBER.finditer(text):
        before, after = text[: number.start()], text[number.end() :]
        can_begin = ")" in number[0] or before.rstrip(" ")[-1:] in ".?!:,\n"
        # In "Flat 2.\n2. Track it", the number that starts a line is the list's.
        comes_later = not before.endswith("\n") and f"\n{number[0]} " in after
        if int(number[1]) == expected and (expected > 1 or can_begin) and not comes_later:
            text, expected = before + "\0" * len(number[0]) + after, expected + 1
    return text


def _strength(text: str, joint: re.Match[str]) -> Strength:
    marks = joint[0]
    announcement = _ANNOUNCEMENT.search(text, joint.start(), joint.end() + len("the "))
    if "\0" in marks or (announcement and announcement.start() < joint.end()):
        return Strength.NEW_SUBJECT
    if "\n" in marks:
        is_wrapped = not marks.strip(",: \n") and text[joint.end()].islower()
        return Strength.AND if is_wrapped else Strength.LINE
    if _SENTENCE_END.match(marks) or ";" in marks or ", and" in marks or "and then" in marks:
        return Strength.SENTENCE
    return Strength.AND if any(map(str.isalpha, marks)) else Strength.COMMA


def _outside_conditions(text: str, joints: list[Joint]) -> list[Joint]:
    """Drop the joints that would part a condition from what it tests or what depends on it."""
    kept = set(joints)
    for before, after in pairwise(_sentence_edges(text, joints)):
        inner = [joint for joint in joints if before.end <= joint.start < after.start]
        opening = any(_OPENING_CONDITION.match(text, joint.end) for joint in [before, *inner])
        if condition := _CONDITION.search(text, before.end, after.start):
            # It may be about what stands before it, back to the last change of subject.
            bound = [before, *inner]
            if not (opening or _REFERS_BACK.search(text, before.end, after.start)):
                earlier = [joint for joint in bound if joint.end <= condition.start()]
                changes = [joint for joint in earlier if joint.strength == Strength.NEW_SUBJECT]
                bound = [joint for joint in bound if not changes or joint > changes[-1]]
            kept.difference_update(bound)
        elif opening:
            kept.difference_update(inner)
        else:
            continue
        if any(_LIST_START.match(text, joint.start) for joint in [*inner, after]):
            return [joint for joint in sorted(kept) if joint.start < after.start]
        if after.strength < Strength.NEW_SUBJECT and _SEQUEL.search(text, after.start, after.end):
            kept.discard(after)
    return sorted(kept)


def _sentence_edges(text: str, joints: list[Joint]) -> list[Joint]:
    """Return the joints between sentences, and an empty one at each end of the text."""
    edges = [Joint(0, 0, Strength.LINE)]
    for previous, joint in pairwise([*edges, *joints]):
        # A condition is no sentence by itself, as in "If it is in St. Louis, send it back".
        is_unfinished = previous == edges[-1] and _IF.match(text, previous.end)
        if _SENTENCE_END.search(text, joint.start, joint.end) and not is_unfinished:
            edges.append(joint)
    return [*edges, Joint(len(text), len(text), Strength.LINE)]


def without_asides(text: str) -> str:
    """Return the text without clauses such as "not the mortgage" or "thanks for the refund"."""
    if not _ASIDE_HINT.search(text.lower()):
        return text
    kept, count = _ASIDE.subn("", text)
    return kept.strip(" .,;:-") if count else text
