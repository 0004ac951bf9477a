import sqlite3

import pytest

from routebook.services.web.gateway import listing
from routebook.store.task_index import TaskIndex
from tests.services.web.gateway.calling import REFUND, answer_of, message
from tests.support.scripted_agent import echo, in_turn, keep_working, replying

ask_which = replying(lambda call: call.task("input_required", said="Which invoice?"))


async def listed(web, **params):
    page = (await web.rpc("ListTasks", **params))["result"]
    return [task["id"] for task in page["tasks"]]


async def test_pages_hold_each_task_once_and_the_latest_first(web, book):
    await book.ask(REFUND)  # not sent through the gateway
    ids = [(await web.ask(message(contextId=name)))["id"] for name in "ababa"][::-1]
    pages, token = [], ""
    while not pages or token:
        pages.append((await web.rpc("ListTasks", pageSize=2, pageToken=token))["result"])
        token = pages[-1]["nextPageToken"]
    tasks = [task for page in pages for task in page["tasks"]]
    assert [task["id"] for task in tasks] == ids and {page["totalSize"] for page in pages} == {5}
    assert not any("artifacts" in task for task in tasks)
    assert await listed(web, contextId="b") == ids[1::2]
    assert await listed(web, statusTimestampAfter="2999-01-01T00:00:00Z") == []
    whole = await web.get("/tasks?includeArtifacts=true", headers={"A2A-Version": "1.0"})
    assert [answer_of(task) for task in whole.json()["tasks"]] == [REFUND] * 5
    await book.erase(ids[0])
    assert await listed(web) == ids[1:]


async def test_an_operators_retry_does_not_change_how_a_task_is_listed(web, agent, book):
    agent.script = in_turn(replying(lambda call: call.task("failed")), echo)
    failed = (await web.ask())["id"]
    assert (await book.result(await book.retry(failed))).status == "completed"
    assert await listed(web, status="TASK_STATE_FAILED") == [failed]
    assert await listed(web, status="TASK_STATE_COMPLETED") == []


async def test_a_task_is_listed_by_the_state_of_its_last_turn(web, agent):
    agent.script = in_turn(ask_which, ask_which, ask_which, echo, keep_working)
    answered, abandoned, asking = [(await web.ask())["id"] for _ in range(3)]
    await web.ask(message("12", taskId=answered))
    await web.rpc("CancelTask", id=abandoned)
    working = (await web.reaches((await web.ask(wait=False))["id"], "working"))["id"]
    rejected = (await web.ask(message("zebra xylophone")))["id"]
    for state, task_id in {
        "COMPLETED": answered,
        "CANCELED": abandoned,
        "INPUT_REQUIRED": asking,
        "WORKING": working,
        "REJECTED": rejected,
    }.items():
        assert await listed(web, status=f"TASK_STATE_{state}") == [task_id]
    assert len(await listed(web)) == 5


@pytest.mark.parametrize("condition", [listing.OF_OWNER, listing.OF_CONTEXT])
def test_a_page_scans_no_other_tasks(condition, tmp_path):
    TaskIndex(tmp_path / "index.sqlite").close()
    query = f"EXPLAIN QUERY PLAN SELECT * FROM tasks WHERE {condition}"
    database = sqlite3.connect(tmp_path / "index.sqlite")
    assert "SEARCH tasks USING INDEX gateway_" in database.execute(query, ("", 1)).fetchone()[3]
    database.close()
