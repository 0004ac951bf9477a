"""NATS servers, coordinators, dispatchers and agents, as children on loopback."""

import asyncio
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from bench.faults.agents import ROLES, names_in
from routebook.broker.bus import retry_forever
from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import create_stream, delete_stream
from routebook.services.local_server import find_program, version_of
from tests.support.waiting import eventually

ROUTEBOOK = [sys.executable, "-m", "routebook"]
PATIENCE_S = 120
_CLUSTER_S = 20
_POLL_S = 0.05
_LEADING = re.compile(r"^.*leading from position (\d+).*\n", re.MULTILINE)


def cpu_s_of_ended_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Child:
    """A process that can be started again. All its lives write to one file."""

    def __init__(self, kind, log, words, sign="^ready"):
        self.kind, self.log, self.words, self._sign = kind, log, list(map(str, words)), sign
        self.process = None
        self.env = {}
        self.proxy = None  # the child through which it reaches NATS
        self.process_group = None  # 0 for a group of its own, which Ctrl-C does not reach
        self.cpu_s = 0.0  # of the lives that have ended
        self._read_to, self._output, self._leading = 0, "", None

    @property
    def output(self):
        """The lines of this life."""
        self._read_new_lines()
        return self._output

    @property
    def has_ended(self):
        if self.process is None:
            return False
        before_s, status = cpu_s_of_ended_children(), self.process.poll()
        self.cpu_s += cpu_s_of_ended_children() - before_s
        return status is not None

    def launch(self):
        with self.log.open("ab") as file:
            self._read_to, self._output, self._leading = file.tell(), "", None
            self.process = subprocess.Popen(
                self.words,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | self.env,
                cwd=Path(__file__).parents[2],
                process_group=self.process_group,
            )

    async def says(self, pattern):
        async with asyncio.timeout(PATIENCE_S):
            while True:
                has_ended = self.has_ended
                if match := re.search(pattern, self.output, re.MULTILINE):
                    return match
                assert not has_ended, f"{self.log.stem} has ended:\n{self.output[-2000:]}"
                await asyncio.sleep(_POLL_S)

    async def ready(self):
        await self.says(self._sign)

    async def start(self):
        self.launch()
        await self.ready()

    async def stop(self):
        self.process.terminate()
        await eventually(lambda: self.has_ended, PATIENCE_S)
        return self.process.returncode

    def kill(self):
        if self.process:
            before_s = cpu_s_of_ended_children()
            self.process.kill()
            self.process.wait()
            self.cpu_s += cpu_s_of_ended_children() - before_s
            if "LD_PRELOAD" in self.env:  # these would be in the way of a process with the same id
                for leftover in Path("/dev/shm").glob(f"*faketime_s*_{self.process.pid}"):
                    leftover.unlink()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def set_clock(self, offset_s):
        """Set its wall clock off by this much. libfaketime reads the file once a second."""
        (draft := self.log.with_suffix(".draft")).write_text(f"{offset_s:+d}\n")
        draft.replace(self.log.with_suffix(".clock"))

    def led_from(self):
        """The log position at which a coordinator last began to lead; -1 if it never has."""
        self._read_new_lines()
        return int(self._leading[1]) if self._leading else -1

    def took_office_at(self):
        """When a coordinator that has led last began to lead, in seconds since 1970."""
        return datetime.fromisoformat(json.loads(self._leading[0])["time"]).timestamp()

    def _read_new_lines(self):
        if self.process and self.log.stat().st_size > self._read_to:
            with self.log.open("rb") as file:
                file.seek(self._read_to)
                data = file.read()
            data = data[: data.rfind(b"\n") + 1]
            lines = data.decode(errors="replace")
            self._read_to, self._output = self._read_to + len(data), self._output + lines
            *_, self._leading = self._leading, *_LEADING.finditer(lines)


class Site:
    """Nothing runs until it is started. Leaving the `with` block kills all."""

    def __init__(self, folder, nodes=1, copies=2, program=None, concurrency=16):
        self.folder, self.config, self.keys = folder, folder / "routebook.toml", folder / "keys"
        self.journal, self.archive = folder / "runs.txt", folder / "archive"
        self._concurrency, self._port_holders = concurrency, []
        self.servers, self.settings = self._servers(nodes, program or find_program())
        self._ports = {name: self._hold_port() for name in ROLES}
        self.agents = [self._agents(domain) for domain in ("internal", "partner")]
        self.configure(replicas=nodes or 1)
        self.coordinators = [self._service("coordinator", n) for n in range(copies)]
        self.dispatchers = [self._service("dispatcher", n) for n in range(copies)]
        self.children = [*self.servers, *self.agents, *self.coordinators, *self.dispatchers]
        self.archiving = Child("archive", folder / "archive.log", [])  # `Archiver` runs it

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in (*self.children, self.archiving):
            child.kill()
        for holder in self._port_holders:
            holder.close()

    async def start(self):
        await asyncio.gather(self.start_servers(), *(child.start() for child in self.agents))
        await asyncio.gather(*(child.start() for child in self.coordinators + self.dispatchers))

    async def start_servers(self):
        """Start those that are not running, and wait until a cluster can hold a copy on each.

        Servers of 2.10 that start together sometimes never offer one of themselves for a stream.
        The cluster is then started again.
        """
        while True:
            for server in self.servers:
                if server.process is None or server.has_ended:
                    await server.start()
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLUSTER_S):
                    return await self._place_a_stream()
            for server in self.servers:
                await server.stop()

    async def _place_a_stream(self):
        if len(self.servers) > 1:
            config = {"subjects": ["probe"], "num_replicas": len(self.servers)}
            async with open_bus(self.settings) as bus:
                await retry_forever(lambda: create_stream(bus, "PROBE", config))
                await retry_forever(lambda: delete_stream(bus, "PROBE"))

    async def add_proxies(self):
        """Make each service reach NATS through a proxy of its own. Call this before `start`."""
        ports = re.findall(r":(\d+)", self.settings.url)
        for child in self.coordinators + self.dispatchers:
            words = [sys.executable, "-m", "bench.faults.proxy", *ports]
            child.proxy = Child("proxy", self.folder / f"proxy-{child.log.name}", words)
            self.children.append(child.proxy)
            child.proxy.process_group = child.process_group
            child.proxy.launch()
        for child in self.coordinators + self.dispatchers:
            own_ports = (await child.proxy.says(r"^ready (.*)\n"))[1].split()
            urls = ",".join(f"nats://127.0.0.1:{port}" for port in own_ports)
            child.words[child.words.index("--nats") + 1] = urls

    def add_fake_clocks(self, libfaketime):
        """Let `Child.set_clock` work on the services. Call this before `start`."""
        for child in self.coordinators + self.dispatchers:
            child.set_clock(0)
            child.env = {
                "LD_PRELOAD": str(libfaketime),
                "FAKETIME_TIMESTAMP_FILE": str(child.log.with_suffix(".clock")),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            }

    def set_illness(self, agent, illness):
        (self.folder / f"{agent}.illness").write_text(illness)

    def add_whole_up(self, data):
        """For a site with no nodes and no copies: one `up` that runs a server of its own."""
        port = self._hold_port()
        words = [*ROUTEBOOK, "up", "--data", data, "--port", port, "--config", self.config]
        self.settings = NatsSettings(f"nats://127.0.0.1:{port}")
        self.coordinators.append(up := Child("up", self.folder / f"up-{port}.log", words))
        self.children.append(up)
        return up

    @property
    def leader(self):
        return max(self.coordinators, key=Child.led_from)

    def configure(self, replicas):
        # Partners are cheaper, so only the trust domain keeps a task from them.
        agents = "".join(
            f'[agents.{name}]\nurl = "http://127.0.0.1:{self._ports[name]}"\n'
            f'trust_domain = "{role.domain}"\n'
            f"approval = {str(role.approval).lower()}\nconcurrency = {self._concurrency}\n"
            f'cost_class = "{"low" if role.domain == "partner" else "high"}"\n'
            for name, role in ROLES.items()
        )
        rest = '[routes.hasty]\nmax_wait = "1s"\n[matcher]\nmodel = "none"\n'
        rest += "[routes.splitting]\nsplit = true\n"
        self.config.write_text(f"{agents}{rest}[storage]\nreplicas = {replicas}\n")

    def _hold_port(self):
        """Return a port that stays reserved while its server is down.

        Linux lets a server with SO_REUSEADDR listen beside a socket that is only bound, and gives
        that port to no other socket that asks for a free one.
        """
        self._port_holders.append(holder := socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _servers(self, nodes, program):
        ports = [(self._hold_port(), self._hold_port()) for _ in range(nodes)]
        routes = [f"nats://127.0.0.1:{route}" for _, route in ports]
        sync = {"sync_interval": "always"} if version_of(program) >= (2, 10) else {}
        servers = []
        for number, (port, route) in enumerate(ports):
            name = f"nats-{number}"
            jetstream = {"store_dir": str(self.folder / name), **sync}
            config = {"server_name": name, "listen": f"127.0.0.1:{port}", "jetstream": jetstream}
            if nodes > 1:
                config["cluster"] = {"name": "c", "listen": f"127.0.0.1:{route}", "routes": routes}
                config["cluster"]["no_advertise"] = True  # or clients would go around a proxy
            (file := self.folder / f"{name}.conf").write_text(json.dumps(config, indent=1))
            words = [program, "--config", file]
            servers.append(Child("nats", self.folder / f"{name}.log", words, "Server is ready"))
        return servers, NatsSettings(",".join(f"nats://127.0.0.1:{port}" for port, _ in ports))

    def _agents(self, domain):
        ports = [self._ports[name] for name in names_in(domain)]
        words = [sys.executable, "-m", "bench.faults.agents", domain, self.journal, *ports]
        return Child("agents", self.folder / f"agents-{domain}.log", words)

    def _service(self, kind, number):
        words = [*ROUTEBOOK, "up", "--nats", self.settings.url, "--only", kind]
        if kind == "coordinator":
            words += ["--keys", self.keys, "--config", self.config]
            words += ["--data", self.folder / f"{kind}-{number}"]  # for its task index
        return Child(kind, self.folder / f"{kind}-{number}.log", words)
