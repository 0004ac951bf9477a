"""Runs compose.yaml's commands as local processes. Only addresses and mounted paths change."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import httpx
import yaml

from routebook.services.local_server import find_program
from tests.support.servers import free_port
from tests.support.system import Process
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
NEWEST_NATS = ROOT / ".tools/nats-newest/usr/sbin/nats-server"
NATS = NEWEST_NATS if NEWEST_NATS.exists() else find_program()


def interpolate(text, variables):
    def value(match):
        name, operator, word = match.groups()
        given = variables.get(name, "")
        assert given or operator != "?", word
        return {"-": given or word, "+": given and word}.get(operator, given)

    return re.sub(r"\$\{(\w+)(?::([-+?])([^}]*))?\}", value, text)


class LocalCompose:
    def __init__(self, folder, variables, stack):
        self._folder, self._stack = folder, stack
        file = yaml.safe_load(interpolate((ROOT / "compose.yaml").read_text(), variables))
        self.services = {
            name: service
            for name, service in file["services"].items()
            if set(service.get("profiles", [])) <= {variables.get("COMPOSE_PROFILES")}
        }
        self._hosts = "|".join([r"0\.0\.0\.0", r"127\.0\.0\.1", *file["services"]])
        self.ports = defaultdict(self._unused_port)  # by (service, port)
        self.processes = {}

    def up(self):
        """Like `docker compose up --wait`."""
        for name in self.services:  # the file lists each service after those that it needs
            for needed in self.services[name].get("depends_on", {}):
                self._await_health(needed)
            self._start(name)
        for name in self.services:
            self._await_health(name)

    def _start(self, name):
        service = self.services[name]
        for target, source in self._mounts(name).items():
            source.mkdir(exist_ok=True)
            for file in (ROOT / "deploy").iterdir() if target == "/etc/routebook" else ():
                (source / file.name).write_text(self._local(name, file.read_text()))
        command = self._words(name, service["command"])
        for replica in range(service.get("deploy", {}).get("replicas", 1)):
            log = self._folder / f"{name}.{replica}.log"
            process = Process(command, log, self._environment(name), self._folder)
            self.processes[name] = self._stack.enter_context(process)

    def _await_health(self, name):
        if "healthcheck" not in self.services[name]:
            assert self.processes[name].wait() == 0, self.processes[name].output
            return
        _, *command = self._words(name, self.services[name]["healthcheck"]["test"])

        def healthy():
            assert self.processes[name].poll() is None, self.processes[name].output
            if command[0] != "wget":
                env = os.environ | self._environment(name)
                return subprocess.run(command, env=env, capture_output=True).returncode == 0
            try:  # this machine may lack the image's wget
                return httpx.get(command[-1]).is_success
            except httpx.TransportError:
                return False

        if command[0] != "wget":  # saves starting a check over and over
            self.processes[name].wait_for("^(ready|http)")
        wait_until(healthy, timeout_s=90)

    def _mounts(self, name):
        pairs = (volume.split(":")[:2] for volume in self.services[name].get("volumes", []))
        return {
            target: self._folder / (f"{name}-files" if source.startswith(".") else source)
            for source, target in pairs
        }

    def _environment(self, name):
        given = self.services[name].get("environment", {})
        return {key: self._local(name, value) for key, value in given.items() if value} | {
            "PATH": os.pathsep.join(
                [*(str(Path(p).parent) for p in (sys.executable, NATS)), os.defpath]
            ),
            "HF_HOME": str(self._folder / "models"),
            "HF_HUB_OFFLINE": "1",
        }

    def _words(self, name, words):
        return [self._local(name, word) for word in words]

    def _local(self, name, text):
        def address(match):
            owner = name if match[1][0].isdigit() else match[1]
            return f"127.0.0.1:{self.ports[owner, int(match[2])]}"

        text = re.sub(rf"\b({self._hosts}):(\d+)", address, text)
        text = re.sub(r"(?<=^--port=)\d+", lambda port: str(self.ports[name, int(port[0])]), text)
        for target, source in self._mounts(name).items():
            text = re.sub(rf'(?<![^"]){target}\b', str(source), text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def _unused_port(self):
        return next(port for port in iter(free_port, None) if port not in self.ports.values())
