from tests.coordinator.conftest import open_rig, rig

__all__ = ["open_rig", "rig"]
