"""Words that say little or nothing about a task's subject.

A few cards are too little text to learn them from, so they are listed.
"""

_ENGLISH = """
    a able about actually after again all also am an and another any are as assist at be been being
    but by can could d dear did do does don first for from get give had has have he hello help her
    here hey hi him his how i if in including instead into is it its just kindly know last let like
    ll looking m may me might more much must my need next no not now of ok okay on one or other our
    please possible previous provide re really regarding s same second shall she should so some
    specifically still such sure t tell than thank thanks that the their them then there these they
    this those to too trying us ve very want was we were what when where which who why will with
    wondering would yeah yes you your
"""
_KOREAN = """
    가 과 그 그거 그럼 그리고 나 내 네 는 도 를 및 뭐야 부탁드립니다 부탁해 싶어
    싶어요 수 아니 아니요 알려 알려주세요 알려줘 어떻게 에 에서 예 와 은 을 응 의 이
    있나요 있습니다 있어 있어요 저 제 좀 주세요 줘 합니다 해 해요 해주세요 해줘
"""
_FRENCH_GERMAN_SPANISH_PORTUGUESE = """
    au avec ce dans de des du en est et il j je l la le les ma mes mon ne non oui pas pour que qui
    sur un une vous
    auf bitte das dem den der die ein eine einen für ich ist ja mein meine mir mit nein nicht sie
    und von wie zu
    con del el es las los mi para por se sí su una y
    da e em meu minha na não o sim um uma
"""

FUNCTION_WORDS = frozenset((_ENGLISH + _KOREAN + _FRENCH_GERMAN_SPANISH_PORTUGUESE).split())

# Found on any card and in any request. They count for a little: "open an issue" is a subject.
_VAGUE = """
    agent answer handle id info information issue name number problem question request show
    afternoon day evening month morning today tomorrow tonight week year yesterday
    monday tuesday wednesday thursday friday saturday sunday
    문의 문제 번호 요청 질문 처리 도와줍니다
    내일 다음 시 아침 어제 오늘 오전 오후 이번 저녁 지난
"""
VAGUE_WORDS = frozenset(_VAGUE.split())

# What frameworks and templates put on a card: as a skill's id, a tag, an example or a description.
_PLACEHOLDERS = """
    a2a adk agno ai ask assistant basic bot call chat conversation core default example execute
    exposed general generic helpful interact interaction invoke llm lookup main message model my
    primary process query reply respond run s sample search send skill task tool world
"""
PLACEHOLDER_WORDS = frozenset(_PLACEHOLDERS.split())
