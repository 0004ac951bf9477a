from routebook.routing.examples import ExampleIndex, TaskLabel
from routebook.schemas.subjects import full_id

BY_LLM, BY_PERSON = TaskLabel("billing", 1, "llm"), TaskLabel("shipping", 1, "feedback")


def test_a_flood_from_one_producer_displaces_only_its_own_examples():
    index = ExampleIndex()
    index.add_by_person("taught", BY_PERSON)
    for producer, tasks in (("quiet", 3), ("loud", 100)):
        for number in range(tasks):
            index.add_by_llm(full_id(producer, str(number)), BY_LLM, kept=10)
    kept = [full_id("quiet", str(n)) for n in range(3)]
    kept += [full_id("loud", str(n)) for n in range(93, 100)]
    assert [task for task, _ in index.labels()] == [*kept, "taught"]


def test_a_person_outranks_the_llm():
    index = ExampleIndex()
    for task in ("taught", "corrected", "confirmed"):
        index.add_by_llm(task, BY_LLM, kept=10)
    index.add_by_person("taught", BY_PERSON)
    index.overrule_llm("corrected", "shipping", by_person=True)
    index.overrule_llm("confirmed", "billing", by_person=True)
    assert dict(index.labels()) == {"confirmed": BY_LLM, "taught": BY_PERSON}
