"""Texts and cards that the English model cannot read."""

import pytest

from routebook.matching.matcher import Matcher
from routebook.matching.models import load_models
from routebook.schemas.rules import Matching
from tests.matching.registries import DESK, DESK_TASKS, KOREAN, agent, best_of, relevant

TASKS = {
    "Ich habe mein Passwort vergessen": "technical",
    "Quiero que me devuelvan el dinero del último pago": "billing",
    "Je voudrais changer l'adresse de livraison": "shipping",
    "Aplikasi saya terus macet saat dibuka": "technical",
    "我想申请退款": "billing",
    "비밀번호를 잊어버렸어요": "technical",
    "Я забыл свой пароль": "technical",
}


def test_the_multilingual_model_routes_other_languages_to_english_cards(both_models):
    matcher = Matcher(DESK, both_models)
    tasks = TASKS | DESK_TASKS
    assert {text: relevant(matcher, text) for text in tasks} == {t: [a] for t, a in tasks.items()}
    assert best_of(matcher, "Ich habe mein Passwort vergessen").is_sure
    assert not matcher.needs_multilingual


def test_an_english_task_reaches_a_card_in_another_language(model, both_models):
    agents = [KOREAN[2], DESK[1], DESK[2]]
    assert Matcher(agents, model).needs_multilingual
    assert relevant(Matcher(agents, both_models), "I want a refund of my bill") == ["결제"]


@pytest.mark.parametrize("text", TASKS)
def test_a_text_in_another_language_asks_for_the_multilingual_model(text, model):
    matcher = Matcher(DESK, model)
    assert not matcher.needs_multilingual
    assert not best_of(matcher, text).is_sure
    assert matcher.needs_multilingual
    assert model.needs_multilingual([text])


def test_typing_errors_names_short_texts_and_code_ask_for_no_download(model):
    texts = [
        *("morgage intrest rate??", "mkae yur volume quoeter plaese", "asdfghjkl", "42", "👍"),
        *("Refund José Müller", "Krzysztof Wiśniewski payslip", "Juan Carlos de la Cruz Hernández"),
        *("Refund 李明", "Иван Петров needs access", "flights Düsseldorf Zürich", "π ≈ 3.14"),
        *("sayonara", "does dominos deliver", "translate 안녕하세요", "Lorem ipsum dolor sit amet"),
        *("kubectl rollout hangs", "def foo(x): return np.linalg.svd(x)", "aGVsbG8gd29ybGQgdGg="),
        'What is "Ich habe mein Passwort leider schon wieder vergessen"?',
    ]
    assert [text for text in texts if model.needs_multilingual([text])] == []
    matcher = Matcher([*DESK, agent("Krzysztof Wiśniewski")], model)
    matcher.match_many(texts, [None] * len(texts))
    assert not matcher.needs_multilingual


def test_a_text_that_no_loaded_model_reads_is_routed_by_words_but_unsure(model):
    english_only = load_models(Matching(multilingual_model="none"))
    matcher, text = Matcher(KOREAN, english_only), "응답 속도가 너무 느려요"
    assert best_of(Matcher(KOREAN), text).is_sure
    assert (relevant(matcher, text), best_of(matcher, text).is_sure) == (["성능"], False)
    assert not matcher.needs_multilingual
