"""Small registries of the kind that people start with, and model-labelled tasks for them."""

from typing import NamedTuple

from routebook.schemas.agents import Agent, Card, Skill
from routebook.schemas.rules import ONE, Route, Rules

RULES = Rules()


class Best(NamedTuple):
    agent: str | None
    probability: float

    @property
    def is_sure(self):
        return self.probability >= Route("").min_confidence / ONE


def best_of(matcher, text):
    (match,) = matcher.match_many([text], [None])
    return Best(match.fits[0].agent, match.probabilities[0] / ONE) if match.fits else Best(None, 0)


def fits_of(matcher, text, allowed=None):
    return matcher.match_many([text], [allowed])[0].fits


def relevant(matcher, text, allowed=None):
    fits = fits_of(matcher, text, allowed)
    return [f.agent for f in fits if f.value >= max(RULES.floor, fits[0].value - RULES.margin)]


def agent(name, description="", *skills, title=None, configured=None, **settings):
    settings["description"] = configured
    card = Card(title or name, description, skills)
    return Agent(name=name, uri=name, url="http://127.0.0.1:1", card=card, **settings)


def skill(skill_id, description="", tags="", *examples):
    return Skill(skill_id, skill_id.replace("_", " "), description, tuple(tags.split()), examples)


NETOPS = [
    agent(
        "connectivity",
        "Troubleshoots connectivity, DNS and security groups",
        skill("connectivity_check", "Connectivity checks between hosts", "ping"),
        skill("dns", "DNS resolution issues", "dns"),
        skill("firewall", "Security group and firewall diagnostics"),
        skill("unreachable", "Cannot connect or cannot reach errors"),
        title="Connectivity_Troubleshooting_Agent",
    ),
    agent(
        "performance",
        "Network performance analysis",
        skill("flow_logs", "VPC Flow Logs monitoring"),
        skill("pcap", "Traffic mirroring and PCAP analysis", "tshark"),
        skill("tcp", "TCP retransmission issues"),
        skill("latency", "Slow connection or high latency"),
        title="Performance_Agent",
    ),
]
NETOPS_IN_ONE_LINE = [
    agent(
        "connectivity",
        "Connectivity checks between hosts. DNS resolution issues. Security group and firewall "
        "diagnostics. Cannot connect or cannot reach errors.",
    ),
    agent(
        "performance",
        "Network performance analysis. VPC Flow Logs monitoring. Traffic mirroring and PCAP "
        "analysis. TCP retransmission issues. Slow connection or high latency.",
    ),
]
NETOPS_TASKS = {
    "check connectivity": "connectivity",
    "DNS resolution": "connectivity",
    "cannot connect": "connectivity",
    "retransmission": "performance",
    "slow connection": "performance",
    "traffic mirroring": "performance",
    "flow monitor": "performance",
    "Fix retransmission issues for ExampleCorp": "performance",
    "Fix retransmission issues for ExampleCorp Image Application": "performance",
    "The firewall seems to drop packets from the Frankfurt office since Tuesday": "connectivity",
    "DNS 조회가 실패합니다": "connectivity",
    "ExampleCorp의 retransmission 문제를 해결해줘": "performance",
}

DESK = [
    agent(
        "billing",
        "Answers questions about invoices, payments and refunds",
        skill(
            "refunds",
            "Refunds a payment",
            "money",
            "I was charged twice this month",
            "Please refund my last payment",
            "Cancel my subscription and give me my money back",
        ),
        skill("invoices", "Finds and explains invoices", "receipt", "Send me my March invoice"),
    ),
    agent(
        "technical",
        "Fixes errors, crashes and login problems in the app",
        skill(
            "troubleshooting",
            "Diagnoses bugs and outages",
            "bug error",
            "The app crashes when I open it",
            "I cannot log in",
            "The API returns error 500",
        ),
        skill("passwords", "Resets a forgotten password"),
    ),
    agent("shipping", "Tracks parcels and orders, and changes delivery addresses"),
]
DESK_TASKS = {
    "I need a refund for the duplicate charge": "billing",
    "Why is my invoice higher than usual?": "billing",
    "I was charged twice this month": "billing",
    "the app keeps crashing on my phone": "technical",
    "I forgot my password": "technical",
    "Where is my parcel?": "shipping",
    "Please change the delivery address to my office": "shipping",
}
DESK_PARAPHRASES = {  # no word in common with a card
    "you took too much from my credit card": "billing",
    "the software freezes at startup": "technical",
    "my package has not arrived": "shipping",
}

KOREAN = [
    agent(
        "연결",
        "호스트 간 연결성 점검, DNS 해석 문제, 보안 그룹과 방화벽 진단",
        skill("dns", "도메인 이름 조회 실패를 진단합니다", "", "도메인 조회가 안 됩니다"),
        skill("firewall", "방화벽 규칙을 확인합니다", "", "서버에 접속할 수 없어요"),
    ),
    agent(
        "성능",
        "네트워크 성능 분석, 트래픽 미러링, TCP 재전송과 지연 문제",
        skill("tcp", "재전송 원인을 분석합니다", "", "응답 속도가 너무 느려요"),
    ),
    agent("결제", "청구서, 결제, 환불 문의를 처리합니다"),
]
KOREAN_TASKS = {
    "방화벽이 요청을 막는 것 같아요": "연결",
    "서버 접속이 안 돼요": "연결",
    "재전송이 너무 많이 발생합니다": "성능",
    "트래픽을 미러링해 주세요": "성능",
    "지난달 요금 환불을 받고 싶어요": "결제",
}

WEATHER = [agent("weather", "Gives the weather forecast for a city")]
WEATHER_TASKS = {"What will the weather be like in Lisbon tomorrow afternoon?": "weather"}

OFF_TOPIC = [
    "recommend a pasta recipe",
    "Who won the world cup in 1998?",
    "write a poem about autumn leaves",
    "What is the capital of Australia?",
    "translate good morning into Italian",
    "how do I teach my dog to sit",
    "파스타 레시피를 추천해 주세요",
    "제주도 여행 코스를 알려줘",
    "asdf qwer zxcv",
]
FOLLOW_UPS = ["yes", "no, thanks", "ok do it", "and for last week?", "the second one", "42", "네"]
