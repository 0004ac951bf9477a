"""Finds where a text may be cut between two requests, and the clauses that ask for nothing."""

import re

_CONNECTIVE = r"""(?:
    and | also | then | plus | but | next | additionally | afterwards? | meanwhile | separately
  | secondly | lastly | finally | furthermore | moreover | besides | oh | btw | by\ the\ way
  | as\ well\ as | (?:after|before|on\ top\ of)\ that | in\ addition | (?:one\ more|another)\ thing
  | (?:while|when|once)\ (?:you|that)(?:['\u2019](?:re|s)|\ are|\ is)\ (?:at\ it|done)
  | und | außerdem | et | y | además
)\b"""
_JOINT = re.compile(
    r"(?=[^\w'])"  # fails fast inside a word
    rf"(?:[.?!;,:\n]\s+|\n|[\u3002\uff1f\uff01]|\s[-&+/\u2013\u2014]+\s|\s(?={_CONNECTIVE}))"
    rf"(?:{_CONNECTIVE}[,:\s]*)*",
    re.IGNORECASE | re.VERBOSE,
)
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
    re.IGNORECASE | re.VERBOSE,
)
_ASIDE_HINT = re.compile("no|n['\u2019]?t |never|forget|thank|sorry")  # much faster than the above


def joints_of(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each run of punctuation and connectives between two clauses."""
    joints: list[tuple[int, int]] = []
    for joint in _JOINT.finditer(text):
        # In "and I also need" or ". Can you also", the clause has begun at the joint before.
        is_adverb = joints and joint[0].strip().lower() == "also"
        is_inside = is_adverb and text.count(" ", joints[-1][1], joint.start()) < _OPENING_WORDS
        if joint.end() < len(text) and not is_inside:
            joints.append(joint.span())
    return joints


def without_asides(text: str) -> str:
    """Return the text without clauses such as "not the mortgage" or "thanks for the refund"."""
    if not _ASIDE_HINT.search(text.lower()):
        return text
    kept, count = _ASIDE.subn("", text)
    return kept.strip(" .,;:-") if count else text
