"""TLS and credentials files, through the services, a command and the client."""

import asyncio
import base64
import json
import os
import re
from dataclasses import replace

import nkeys
import pytest
import trustme

import routebook
from routebook.broker.app import open_app
from routebook.broker.connection import ConnectionSetup, NatsSettings, open_bus
from routebook.services.local_server import local_server
from tests.support.system import run_routebook, write_config


def new_key(prefix):
    seed = nkeys.encode_seed(os.urandom(32), prefix)
    return nkeys.from_seed(bytearray(seed))


def jwt(subject, issuer, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    names = {"sub": subject.public_key.decode(), "iss": issuer.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, names | {"nats": claims | {"version": 2}}
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()


def operator_mode(creds_file):
    """Writes a user's credentials, and returns the configuration of a server that trusts them."""
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_USER)
    system, account = (new_key(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(2))
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    storage = dict.fromkeys(["conn", "mem_storage", "disk_storage", "streams", "consumer"], -1)
    creds_file.write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(user, account, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    accounts = {
        key.public_key.decode(): jwt(key, operator, type="account", limits=limits)
        for key, limits in [(system, {}), (account, unlimited | storage)]
    }
    return (
        f'operator: "{jwt(operator, operator, type="operator")}"\n'
        f"system_account: {system.public_key.decode()}\n"
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}\n"
    )


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server that wants a client certificate and a credentials file: its URL, and the files."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    files = {name: folder / name for name in ("credentials", "tls_ca", "tls_cert", "tls_key")}
    ours, servers = authority.issue_cert("client.example"), folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(servers)
    authority.cert_pem.write_to_path(files["tls_ca"])
    ours.cert_chain_pems[0].write_to_path(files["tls_cert"])
    ours.private_key_pem.write_to_path(files["tls_key"])
    tls = f'cert_file: "{servers}", key_file: "{servers}", ca_file: "{files["tls_ca"]}"'
    config = f"tls {{{tls}, verify: true, timeout: 30}}\n{operator_mode(files['credentials'])}"
    with local_server(folder / "data", sync=False, extra_config=config) as server:
        yield server.url.replace("nats:", "tls:"), files


def settings_of(url, files):
    return NatsSettings(
        url, **{name.replace("credentials", "creds"): f for name, f in files.items()}
    )


async def test_everything_signs_in(guarded, start_up, tmp_path):
    url, files = guarded
    flags = ["--nats", url, *(f"--{name.replace('_', '-')}={f}" for name, f in files.items())]
    variables = dict(
        zip(
            ["NATS_CREDS", "NATS_CA", "NATS_CERT", "NATS_KEY"],
            map(str, files.values()),
            strict=True,
        )
    )
    up = start_up("-c", write_config(tmp_path / "routebook.toml", ""), *flags)
    await asyncio.to_thread(up.ready)
    async with routebook.connect(url, **files) as book:
        assert (await book.ask("anyone there?")).status == "unroutable"
    replayed = run_routebook("replay", "--json", env={"NATS_URL": url, **variables})
    assert json.loads(replayed.stdout)["matched"] == 1


@pytest.mark.parametrize(
    ("left_out", "mend"),
    [(["credentials"], "credentials"), (["tls_ca"], "--tls-ca"), (["tls_cert", "tls_key"], "TLS")],
)
async def test_what_is_missing_is_named(guarded, left_out, mend):
    url, files = guarded
    with pytest.raises(routebook.Unreachable, match=mend):
        async with routebook.connect(url, **{k: f for k, f in files.items() if k not in left_out}):
            pass


async def test_a_service_that_is_given_two_ways_to_sign_in_says_so(guarded):
    url, files = guarded
    with_token = replace(settings_of(url, files), token="hunter2")
    with_user = NatsSettings(url.replace("://", "://a:hunter2@"), user="b", password="hunter2")
    for settings in (with_token, with_user):
        with pytest.raises(routebook.InvalidInput, match="more than one way") as refusal:
            async with open_app(settings):
                pass
        assert "hunter2" not in str(refusal.value)


async def test_a_file_that_holds_no_credentials_is_named(guarded):
    url, files = guarded
    with pytest.raises(routebook.InvalidInput, match="tls_ca"):
        async with routebook.connect(url, **files | {"credentials": files["tls_ca"]}):
            pass


@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n", "\n\n", "\n  "])
async def test_credentials_that_an_editor_saved_again_sign_in(guarded, tmp_path, line_end):
    url, files = guarded
    text = files["credentials"].read_text().replace("\n", line_end).strip()
    (saved := tmp_path / "user.creds").write_text(text, "utf-8-sig")
    async with open_bus(settings_of(url, files | {"credentials": saved})) as bus:
        assert bus.connection.is_connected


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("credentials", lambda text: text.encode("utf-16"), "UTF-8"),
        ("credentials", lambda text: text.replace("\nSUA", "\nSUZ").encode(), "JWT and seed"),
        ("tls_ca", lambda text: text.encode("utf-16"), "UTF-8"),
        ("tls_key", lambda text: text.encode("utf-16"), "UTF-8"),
    ],
)
async def test_a_file_that_cannot_be_read_says_why(guarded, tmp_path, name, change, cause):
    url, files = guarded
    (saved := tmp_path / "saved").write_bytes(change(files[name].read_text()))
    with pytest.raises(routebook.InvalidInput, match=f"{re.escape(str(saved))}.*{cause}"):
        async with routebook.connect(url, **files | {name: saved}):
            pass


def test_each_connection_takes_the_last_whole_credentials(guarded, tmp_path):
    url, files = guarded
    operator_mode(file := tmp_path / "user.creds")
    setup = ConnectionSetup(settings_of(url, files | {"credentials": file}))
    credentials = setup.options()["user_credentials"]
    operator_mode(file)
    seed = re.search(r"\nSUA\w+\n", file.read_text())[0]
    assert seed in credentials.data
    file.write_text("")
    assert seed in credentials.data
    assert seed.strip() not in f"{credentials} {credentials!r}"


@pytest.mark.parametrize("scheme", ["tls", "nats"])
async def test_asking_for_tls_never_falls_back_to_plain_text(guarded, nats_url, scheme):
    with pytest.raises(routebook.Unreachable, match="TLS"):
        async with routebook.connect(nats_url.replace("nats", scheme), tls_ca=guarded[1]["tls_ca"]):
            pass
