"""The ranges of configured values. They are checked wherever a request or a log is decoded."""

from typing import Annotated

from msgspec import Meta

from routebook.schemas.limits import LABEL_CHARS, LONGEST_MS, NAME_CHARS, URL_CHARS

Duration = Annotated[int, Meta(ge=1, le=LONGEST_MS)]
Wait = Annotated[int, Meta(ge=0, le=LONGEST_MS)]
Label = Annotated[str, Meta(max_length=LABEL_CHARS)]
Url = Annotated[str, Meta(max_length=URL_CHARS)]
SubjectName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z", max_length=NAME_CHARS)]
