"""Flower's SuperLink inside our own process: one gRPC port, and no control port at all."""

import logging
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc
from flwr.app import Message, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2_grpc import add_FleetServicer_to_server
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import (
    NodeAuthServerInterceptor,
)
from flwr.server.superlink.linkstate import LinkState, LinkStateFactory
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.grpc import generic_create_grpc_server
from flwr.supercore.interceptors import RpcErrorTranslationServerInterceptor
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from sqlalchemy import Engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import OperationalError

from nucfl.engines.federation.address import Address
from nucfl.engines.federation.fleet import Fleet
from nucfl.engines.federation.kits import ServerKit
from nucfl.engines.federation.mailroom import Mailroom
from nucfl.engines.federation.packing import FINISHED, HEARTBEAT_SECONDS, MAX_REQUEST_BYTES, pack
from nucfl.engines.federation.spool import Spool
from nucfl.engines.grid import BaseGrid
from nucfl.errors import InputError, RunError

FAREWELL_SECONDS = 10
CALLS_PER_SITE = 16


class Link(BaseGrid):
    """The Grid of a real federation. A message waits for its site until it is cancelled."""

    def __init__(
        self, mailroom: Mailroom, run: Run, names: dict[int, str], faults: list[BaseException]
    ) -> None:
        super().__init__(run)
        self.names = names
        self._mailroom = mailroom
        self._faults = faults

    def wait(self, seconds: float) -> None:
        self._mailroom.wait(seconds)

    def cancel(self, message_id: str) -> None:
        self._mailroom.withdraw(message_id)

    def get_node_ids(self) -> Iterable[int]:
        self._check_database()
        return self._mailroom.online()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self._mailroom.post(pack(message)) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._check_database()
        return self._mailroom.collect(message_ids)

    def dismiss(self) -> None:
        """Tell the sites that the run has finished. After a failure they wait for a resume."""
        farewells = [Message(RecordDict(), node_id, FINISHED) for node_id in self.get_node_ids()]
        self.send_and_receive(farewells, timeout=FAREWELL_SECONDS)

    def _check_database(self) -> None:
        if self._faults:
            raise RunError("The link's database failed.")


@contextmanager
def open_link(kit: ServerKit, listen: Address, folder: Path) -> Iterator[Link]:
    """Serve the kit's sites. `folder` holds only messages in flight, and is removed after."""
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    with _database(folder) as (states, faults):
        state = states.state()
        names = {_register(state, key): name for name, key in kit.sites.items()}
        run = _create_run(state)
        mailroom = Mailroom(state, run.run_id, Spool(folder))
        server = _listen(kit, listen, states, Fleet(states, mailroom, names, kit.revoked))
        try:
            yield Link(mailroom, run, names, faults)
        finally:
            mailroom.close()
            server.stop(grace=1).wait()


@contextmanager
def _database(folder: Path) -> Iterator[tuple[LinkStateFactory, list[BaseException]]]:
    """A write that fails in a site's request is noted, or a full disk would look like silence."""
    faults: list[BaseException] = []

    def note(context: ExceptionContext) -> None:
        if isinstance(context.original_exception, sqlite3.OperationalError):
            faults.append(context.original_exception)

    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True, mode=0o700)
    path = str(folder / "link.db")
    event.listen(Engine, "handle_error", note)
    try:
        yield LinkStateFactory(path, NoOpFederationManager(), ObjectStoreFactory()), faults
    except (RunError, OperationalError) as error:
        if not faults:
            raise
        raise RunError(
            f"Cannot write {path}: {faults[0]}. Finished rounds are safe: "
            "free some disk space and continue with --resume."
        ) from error
    finally:
        event.remove(Engine, "handle_error", note)
        shutil.rmtree(folder, ignore_errors=True)  # the next start removes what is left


def _register(state: LinkState, public_key: bytes) -> int:
    node_id = state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)
    # Flower takes messages for an offline node, but not for one that has never been online.
    state.activate_node(node_id, HEARTBEAT_SECONDS)
    state.deactivate_node(node_id)
    return node_id


def _create_run(state: LinkState) -> Run:
    """The run stays pending: a running one would expire while this machine sleeps."""
    run_id = state.create_run(
        None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
    )
    [run] = state.get_run_info(run_ids=[run_id])
    TaskIdentity.run_id = run_id
    TaskIdentity.task_id = run.primary_task_id or 0
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    return run


def _listen(kit: ServerKit, listen: Address, states: LinkStateFactory, fleet: Fleet) -> grpc.Server:
    try:
        server = generic_create_grpc_server(
            (fleet, add_FleetServicer_to_server),
            str(listen),
            max_concurrent_workers=CALLS_PER_SITE * (len(kit.sites) + 1),
            max_message_length=MAX_REQUEST_BYTES,
            certificates=(kit.authority, kit.certificate, kit.key),
            interceptors=[
                RpcErrorTranslationServerInterceptor(),
                NodeAuthServerInterceptor(states),
            ],
        )
    except (SystemExit, RuntimeError) as error:  # Flower exits where it cannot bind
        raise InputError(
            f"Cannot listen on {listen}: the port is in use, or the address is not this "
            "machine's. Stop what is using it, or give --listen HOST:PORT."
        ) from error
    server.start()
    return server
