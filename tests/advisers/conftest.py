import pytest

from tests.advisers.llm import KEY, local_llm


@pytest.fixture
async def llm(monkeypatch):
    async with local_llm() as llm:
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield llm
