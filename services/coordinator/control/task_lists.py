"""Answers the verbs `tasks` and `related` from the leader's task index."""

from msgspec.structs import replace

from routebook.schemas.errors import InvalidInput, NotFound
from routebook.schemas.subjects import full_id
from routebook.schemas.task_lists import AskRelated, ListTasks, Related, TaskPage
from routebook.services.coordinator.control.users import Users
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.related import related_to


async def list_tasks(leader: Leader, keys: Keys, users: Users, request: ListTasks) -> TaskPage:
    import numpy as np

    from routebook.store.task_search import FIELDS, Query, list_page

    filters, index = request.filters, leader.index
    known = {*FIELDS, "user_id"} - {"q"}  # the index holds no words
    if unknown := filters.keys() - known:
        raise InvalidInput(
            f"there is no filter {min(unknown)[:60]!r}; use {', '.join(sorted(known))}"
        )
    query = Query.parse(filters)
    await leader.committed()
    found: list[set[int]] = []
    if query.conversation:
        names = [full_id(each, query.conversation) for each in (None, *leader.state.producers)]
        turns = (index.select("conversation = ?", keys.conversation(name)) for name in names)
        found.append({row.sequence for rows in turns for row in rows})
    if typed := filters.get("user_id"):
        try:
            messages = index.messages_of(keys.user(users.resolve(typed)[0]))
        except NotFound:
            messages = []
        found.append({sequence for sequence, _ in messages})
    if found:
        query = replace(query, among=np.array(sorted(set.intersection(*found)), np.int64))
    return await list_page(index, query, request.before, request.limit)


async def list_related(leader: Leader, request: AskRelated) -> Related:
    await leader.committed()
    return related_to(leader.index, request.task_id)
