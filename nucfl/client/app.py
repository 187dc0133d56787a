"""The ClientApp."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from nucfl.protocol.messages import MESSAGE_TYPES


def client_app(handle: Callable[[Message, Context], Message]) -> ClientApp:
    """One that gives each of nucfl's messages to `handle`."""
    app = ClientApp()
    for message_type in MESSAGE_TYPES:
        category, _, action = message_type.partition(".")
        getattr(app, category)(action or "default")(handle)
    return app
