import os

pytest_plugins = [
    "tests.support.scripted_agent",
    "tests.support.servers",
    "tests.support.system",
    "tests.support.office",
    "tests.support.rig",
    "tests.support.llm",
]

# A developer's own settings must not point the tests at a real system.
for name in list(os.environ):
    if name.startswith(("NATS_", "ROUTEBOOK_", "ANTHROPIC_", "OPENAI_")):
        del os.environ[name]
