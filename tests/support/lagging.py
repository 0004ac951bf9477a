"""A stream's leader in a cluster can store a message later than a consumer delivers it."""

from routebook.broker.bus import Bus


def make_leader_lag(monkeypatch, stream):
    """The stream's leader seems empty, until it has been asked for its last sequence twice."""
    real_get, real_last_sequence, asked = Bus.get, Bus.last_sequence, []

    def lags(name):
        return name == stream and len(asked) < 2

    async def get(bus, name, *arguments, **options):
        return None if lags(name) else await real_get(bus, name, *arguments, **options)

    async def last_sequence(bus, name):
        if not lags(name):
            return await real_last_sequence(bus, name)
        asked.append(name)
        return 0

    monkeypatch.setattr(Bus, "get", get)
    monkeypatch.setattr(Bus, "last_sequence", last_sequence)
