from tests.services.dispatcher.conftest import desk

__all__ = ["desk"]
