import os
import signal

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

# A run in the background or under nohup ignores these signals. Its child processes would inherit
# that, whereas a handler gives them the default.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
