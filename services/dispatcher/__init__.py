"""Delivers the attempts that the log assigns, and writes their Results."""

from routebook.services.dispatcher.service import Dispatcher

__all__ = ["Dispatcher"]
