"""NATS as other people configure it."""

import asyncio
import dataclasses
import json
from contextlib import asynccontextmanager

import pytest

import routebook
from routebook.broker.streams import stream_infos
from routebook.services.local_server import find_program
from tests.support.rig import REFUND
from tests.support.system import Process, run_routebook


@asynccontextmanager
async def server(folder, config):
    """Yields the process. The configuration's `STORE` stands for a new folder."""
    folder.mkdir()
    file = folder / "nats.conf"
    file.write_text(f'listen: "127.0.0.1:-1"\n{config.replace("STORE", json.dumps(str(folder)))}')
    with Process([find_program(), "-c", file], folder / "log") as process:
        process.url = "nats://" + (await logged(process, r"client connections on (\S+)\n"))[1]
        yield process


def logged(process, pattern):
    return asyncio.to_thread(process.wait_for, pattern)


async def assert_works(rig):
    await rig.coordinator()
    await rig.dispatcher()
    ids = [await rig.book.publish(REFUND) for _ in range(20)]
    assert {(await rig.book.result(task_id)).status for task_id in ids} == {"completed"}
    assert [each.task_id async for each in rig.book.decisions("reader", count=20)] == ids
    assert (await rig.book.replay()).matched == 20


async def test_a_server_that_limits_pulls(open_rig, tmp_path):
    config = "jetstream { store_dir: STORE, limits { max_request_batch: 3, max_ack_pending: 5 } }"
    async with server(tmp_path / "nats", config) as nats:
        await assert_works(rig := await open_rig(nats.url))
        await rig.stack.aclose()


async def test_a_durable_that_an_operator_made_with_limits(rig):
    await rig.coordinator()
    stream = rig.names.decision_stream
    limits = {"max_batch": 2, "max_expires": 100_000_000, "max_bytes": 5_000}
    config = {"durable_name": "limited", "ack_policy": "explicit", **limits}
    await rig.bus.api(
        f"CONSUMER.CREATE.{stream}.limited", {"stream_name": stream, "config": config}
    )
    ids = [await rig.book.publish(REFUND) for _ in range(9)]
    assert [each.task_id async for each in rig.book.decisions("limited", count=9)] == ids


@pytest.mark.parametrize("more", ["", ", disk_max_stream_bytes: 20MB"])
async def test_an_account_that_requires_a_size_for_each_stream(open_rig, tmp_path, more):
    config = f"""jetstream {{ store_dir: STORE }}
    accounts {{ A {{
        jetstream {{ max_file: 256MB, max_mem: 0, max_bytes_required: true{more} }}
        users: [{{ user: a, password: a }}]
    }} }}
    no_auth_user: a"""
    async with server(tmp_path / "nats", config) as nats:
        await assert_works(rig := await open_rig(nats.url))
        sizes = [info["config"]["max_bytes"] for info in await stream_infos(rig.bus)]
        assert min(sizes) > 4 << 20 and sum(sizes) < 256 << 20
        await rig.book.apply(rig.config('[storage]\nmax_bytes = "1MB"'))
        with pytest.raises(routebook.Refused, match="nearly full"):
            for _ in range(10):
                await rig.book.publish(REFUND, metadata="x" * 500_000)
                await rig.book.status()
        await rig.stack.aclose()


async def test_from_a_leaf_node_with_a_domain_of_its_own(open_rig, tmp_path):
    hub_config = 'jetstream { store_dir: STORE, domain: hub }\nleafnodes { listen: "127.0.0.1:-1" }'
    async with server(tmp_path / "hub", hub_config) as hub:
        address = (await logged(hub, r"leafnode connections on (\S+)\n"))[1]
        remotes = f'leafnodes {{ remotes: [{{ url: "nats://{address}" }}] }}'
        config = f"server_name: edge\njetstream {{ store_dir: STORE, domain: edge }}\n{remotes}"
        async with server(tmp_path / "leaf", config) as leaf:
            await logged(leaf, "JetStream using domains")
            rig = await open_rig(leaf.url)
            rig.settings = dataclasses.replace(rig.settings, js_domain="hub")
            namespace = rig.names.namespace
            connection = routebook.connect(leaf.url, namespace=namespace, js_domain="hub")
            rig.book = await rig.stack.enter_async_context(connection)
            await assert_works(rig)
            assert await stream_infos(rig.bus) == []  # the leaf's own JetStream
            env = {"NATS_URL": leaf.url, "ROUTEBOOK_NAMESPACE": namespace, "NATS_JS_DOMAIN": "hub"}
            sent = await asyncio.to_thread(run_routebook, "send", REFUND, "--id", "a", env=env)
            assert sent.returncode == 0, sent.stderr
            await rig.stack.aclose()
