"""The ClientApp. Whatever goes wrong, the server hears of it without any data values."""

import logging
from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from nucfl.client.site import Site
from nucfl.client.state import StateLostError, StateStore
from nucfl.errors import InputError
from nucfl.protocol.messages import BAD_INPUT, SITE_FAILED, STATE_LOST

log = logging.getLogger("nucfl")


def client_app(
    site_for: Callable[[Context], Site],
    store_for: Callable[[Context], StateStore],
    simulated: bool = False,
) -> ClientApp:
    """A simulated site's data is the user's own, so its errors may say everything."""
    app = ClientApp()

    def reply(handle: Callable[[Site], RecordDict], message: Message, context: Context) -> Message:
        site = site_for(context)
        try:
            return Message(handle(site), reply_to=message)
        except Exception as cause:
            error = _error(cause, simulated)
            if not simulated:
                expected = isinstance(cause, InputError | StateLostError)
                log.error("%s", cause, exc_info=not expected)
            site.record(f"sent an error: {error.reason}")
            return Message(error, reply_to=message)

    def describe(message: Message, context: Context) -> Message:
        return reply(lambda site: site.describe(message), message, context)

    def work(message: Message, context: Context) -> Message:
        return reply(lambda site: site.work(message, store_for(context)), message, context)

    app.query("describe")(describe)
    app.query("ask")(work)
    app.train()(work)
    return app


def _error(cause: Exception, simulated: bool) -> Error:
    if isinstance(cause, StateLostError):
        return Error(STATE_LOST, "its algorithm state is gone")
    if isinstance(cause, InputError):
        public = cause.public or "its data or settings are unusable; the site's own output says why"
        return Error(BAD_INPUT, str(cause) if simulated else public)
    if isinstance(cause, FloatingPointError):
        return Error(SITE_FAILED, "the model gives NaN or infinity there, so training diverged")
    detail = f": {cause}" if simulated else "; the site's own output says why"
    return Error(SITE_FAILED, f"it failed with {type(cause).__name__}{detail}")
