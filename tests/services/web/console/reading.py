"""Reads a page as a person would."""

import html
import re

from tests.support.waiting import eventually

PAGES = ("/", "/review", "/agents", "/traffic", "/quality", "/revisions", "/try")
MARKUP = '<img src=x onerror="document.title=1"><b>{{ 7*7 }}</b> &amp; </textarea></title>'


def words(markup):
    body = re.sub(r"(?s)<(style|select|svg)\b.*?</\1>|<[^>]*>", " ", markup)
    return " ".join(html.unescape(body).split())


def listed(markup):
    return [html.unescape(name) for name in re.findall(r'data-row href=\S+ title="(.*?)"', markup)]


async def loaded(web):
    async def is_loaded():
        return 'class="notice' not in (await web.get("/")).text

    await eventually(is_loaded)
