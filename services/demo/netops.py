"""Two specialists of a network operations team. Routebook knows only what their cards say."""

from dataclasses import dataclass
from typing import Any

from routebook.agents.serve import AgentServer
from routebook.schemas.hosts import LOOPBACK

_NOTICE = "(A canned answer from a demo agent: nothing was really checked.)"


@dataclass(frozen=True)
class CannedAgent:
    """An agent that gives one answer to everything, and says so."""

    name: str
    description: str
    skills: list[dict[str, Any]]
    answer: str

    def server(self, host: str = LOOPBACK, port: int = 0) -> AgentServer:
        return AgentServer(
            lambda text: f"{self.answer}\n{_NOTICE}",
            name=self.name,
            description=self.description,
            skills=self.skills,
            host=host,
            port=port,
        )


CONNECTIVITY = CannedAgent(
    name="Connectivity_Troubleshooting_Agent",
    description="Finds out why one host cannot reach another: DNS, routes and security groups.",
    skills=[
        {
            "id": "connectivity",
            "name": "Connectivity checks",
            "description": "Checks connectivity between hosts that cannot connect "
            "or are unreachable.",
            "tags": ["connectivity", "reachability", "ping"],
            "examples": [
                "The app server cannot reach the database",
                "Check whether web-1 can connect to the cache on port 6379",
            ],
        },
        {
            "id": "dns",
            "name": "DNS diagnosis",
            "description": "Diagnoses DNS resolution failures, missing records and private zones.",
            "tags": ["dns", "resolver"],
            "examples": ["api.example.com does not resolve from inside the VPC"],
        },
        {
            "id": "firewall",
            "name": "Firewall diagnosis",
            "description": "Finds the security group or firewall rule that blocks a port.",
            "tags": ["firewall", "security group"],
            "examples": ["Is a security group blocking port 443?"],
        },
    ],
    answer=(
        "- db.example.com resolves to 10.2.0.14, and a route to it exists\n"
        "- Security group sg-database has no inbound rule for TCP 5432 from 10.1.0.0/16\n"
        "- Fix: add that rule"
    ),
)

PERFORMANCE = CannedAgent(
    name="Performance_Agent",
    description="Finds out why a network is slow: latency, packet loss and TCP behaviour.",
    skills=[
        {
            "id": "tcp-analysis",
            "name": "TCP performance analysis",
            "description": "Analyses TCP retransmission issues, slow connections and high latency.",
            "tags": ["performance", "latency", "retransmission"],
            "examples": [
                "Uploads to the image service have become slow",
                "Why do we see so many TCP retransmissions?",
            ],
        },
        {
            "id": "flow-monitoring",
            "name": "Flow monitoring",
            "description": "Sets up a network flow monitor and reads VPC Flow Logs.",
            "tags": ["flow logs", "monitoring"],
            "examples": ["Show the top talkers in the flow logs"],
        },
        {
            "id": "pcap",
            "name": "Packet capture",
            "description": "Captures packets with traffic mirroring and analyses the PCAP files.",
            "tags": ["pcap", "traffic mirroring", "tshark"],
            "examples": ["Capture the traffic on eni-0a1b and analyse it"],
        },
    ],
    answer=(
        "- Capture: s3://examplecorp-pcaps/image-app/mirror-0001.pcap\n"
        "- tshark: 1,284 of 30,571 segments were retransmitted (4.2%), all to 10.2.0.31\n"
        "- Fix: raise that host's TCP receive buffer, which is capped at 4 KiB"
    ),
)

AGENTS = (CONNECTIVITY, PERFORMANCE)
