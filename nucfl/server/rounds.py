"""The rounds of training, with a checkpoint after each."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict

from nucfl.calibration.assessment import added, bin_sums, metrics_of
from nucfl.calibration.losses import PENALTIES
from nucfl.calibration.metrics import softmax
from nucfl.calibration.steering import steer
from nucfl.errors import RunError
from nucfl.protocol.messages import SITE_FAILED, STATE_LOST, TRAIN, Orders
from nucfl.protocol.questions import Answers, Question, prefixed, under
from nucfl.protocol.records import EXAMPLES, Arrays, from_record, to_record
from nucfl.runs.checkpoint import save_checkpoint
from nucfl.runs.folder import RunFolder
from nucfl.runs.history import History, Record
from nucfl.server.model import ServerModel
from nucfl.server.sites import Sites
from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.algorithms import chosen_algorithm
from nucfl.strategies.base import AlgorithmStrategy, books_of
from nucfl.strategies.nucfl import NUCFL, previous_update_of


class _StateLostError(Exception):
    pass


class Rounds:
    def __init__(self, sites: Sites, model: ServerModel, folder: RunFolder, saved: Arrays) -> None:
        self._sites, self._model, self._folder = sites, model, folder
        self._config, self._progress = config, progress = sites.config, sites.progress
        algorithm = chosen_algorithm(config.strategy)
        inner = AlgorithmStrategy(
            algorithm,
            fraction_train=config.strategy.fraction,
            seed=config.seed,
            buffers=[name for name in model.record if name.startswith("buffers.")],
        )
        weight = config.calibration.weight if config.calibration.loss in PENALTIES else 0.0
        self._strategy = NUCFL(inner, weight=weight)
        self._books = books_of(inner)
        self._books.layers = model.network.layer_sizes
        # If every site is about to get the new model anyway, it can evaluate it then.
        self._evaluation_rides = (
            config.strategy.fraction == 1 and type(algorithm).starts is Algorithm.starts
        )
        self.history = History(folder, progress.latest_records)
        if saved:
            model.adopt(to_record(under("model", saved)))
            self._books.state = under("state", saved)
            previous_update_of(self._strategy).update(under("previous", saved))

    def run(self, on_round: Callable[[Record], object] | None) -> None:
        if not self._folder.checkpoint_path.exists():
            self._save_checkpoint()
        self.history.write()
        while self._progress.round < self._config.rounds:
            self._play(self._progress.round + 1)
            if on_round:
                # Evaluation that rode on this round belongs to the one before.
                known = [record for record in self.history.latest if record["metrics"]]
                on_round({**self.history.latest[-1], "measured": known[-1] if known else None})

    def _save_checkpoint(self) -> None:
        arrays = prefixed("model", from_record(self._model.record))
        arrays |= prefixed("state", self._books.state)
        arrays |= prefixed("previous", previous_update_of(self._strategy))
        self._progress.latest_records = self.history.latest
        save_checkpoint(self._folder.checkpoint_path, arrays, self._progress)

    def _play(self, number: int) -> None:
        transport, progress = self._sites.transport, self._progress
        started, sent, received = time.monotonic(), transport.bytes_sent, transport.bytes_received
        self._sites.admit_latecomers()
        pressure = progress.pressure if self._config.calibration.loss == "global-dca" else None
        while True:
            if progress.state_is_stale:
                self._reset_state(number)
            try:
                token = f"{number}-{secrets.token_hex(4)}"
                record, answers = self._train(number, token, pressure)
                break
            except _StateLostError as lost:
                self._sites.note(f"In round {number}, {lost} had lost its algorithm state.")
                progress.state_is_stale = True

        metrics = self._adopt(number, record)
        progress.round = number
        clients = {}
        for name, told in sorted(self._books.accepted.items()):
            progress.sites[name].state = token if told.get("keeps-state") else None
            clients[name] = {"examples": int(told[EXAMPLES]), "beta": told.get("beta", 0.0)}
            clients[name] |= {"loss": told["loss"]} if "loss" in told else {}
        if tests := [answer["test"] for answer in answers if "test" in answer]:
            self.history.latest[-1]["metrics"] = metrics_of(added(tests))
        if gaps := [answer["gap"] for answer in answers if "gap" in answer]:
            progress.integral, progress.pressure = steer(progress.integral, added(gaps)["sums"])
        if self._sites_evaluate(number) and not self._evaluation_rides:
            asked = self._sites.ask(record, ["test"])
            tests = [answer["test"] for _, answer in asked if "test" in answer]
            metrics = metrics_of(added(tests)) if tests else None

        line: Record = {"round": number, "seconds": time.monotonic() - started, "metrics": metrics}
        line |= {"clients": clients, "left_out": self._books.left_out}
        line["bytes_sent"] = transport.bytes_sent - sent
        line["bytes_received"] = transport.bytes_received - received
        self.history.add(line | ({} if pressure is None else {"pressure": pressure}))
        self._folder.reopen()
        self._save_checkpoint()
        self.history.latest[-1]["seconds"] = time.monotonic() - started
        self.history.write()

    def _is_due(self, number: int) -> bool:
        every = self._config.evaluation.every
        return every > 0 and number % every == 0

    def _sites_evaluate(self, number: int) -> bool:
        """The last round is evaluated with everything else, at the end."""
        return (
            self._model.test is None and self._is_due(number) and 0 < number < self._config.rounds
        )

    def _train(
        self, number: int, token: str, pressure: float | None
    ) -> tuple[ArrayRecord, list[Answers]]:
        sites, books = self._sites, self._books
        members = sites.members
        books.names = {node: name for name, node in sites.nodes.items()}
        books.examples = {name: member.examples for name, member in members.items()}
        books.quorum = sites.quorum(len(members))
        questions: list[Question] = [] if pressure is None else ["gap"]
        if self._evaluation_rides and self._sites_evaluate(number - 1):
            questions.append("test")

        grid = sites.transport.grid
        messages = self._strategy.configure_train(number, self._model.record, ConfigRecord(), grid)
        for message in messages:
            orders = Orders(
                round=number,
                questions=questions,
                state_in=members[books.names[message.metadata.dst_node_id]].state,
                state_out=token,
                pressure=1.0 if pressure is None else pressure,
            )
            sites.address(message.content, orders)
        answers: dict[str, Answers] = {}
        exchange = sites.transport.exchange(
            messages, self._config.strategy.timeout, lambda: len(books.accepted) >= books.quorum
        )
        with closing(exchange) as replies:
            passing = self._taking_answers(replies, questions, answers)
            record, _ = self._strategy.aggregate_train(number, passing)
        assert record is not None
        return record, [answers[name] for name in sorted(answers) if name in books.accepted]

    def _taking_answers(
        self, replies: Iterable[Message], questions: list[Question], answers: dict[str, Answers]
    ) -> Iterator[Message]:
        for reply in replies:
            name = self._books.names[reply.metadata.src_node_id]
            if reply.has_error():
                if reply.error.code == STATE_LOST and self._progress.sites[name].state:
                    raise _StateLostError(name)
            elif questions:
                try:
                    answers[name] = self._sites.read_answers(reply, questions)
                except ValueError as reason:
                    asked = Message(RecordDict(), reply.metadata.src_node_id, TRAIN)
                    reply = Message(Error(SITE_FAILED, str(reason)), reply_to=asked)
            yield reply

    def _reset_state(self, number: int) -> None:
        # The server's state is a sum over the sites', and one site's share cannot be taken out.
        self._books.state = {}
        for member in self._progress.sites.values():
            member.state = None
        self._progress.state_is_stale = False
        self._sites.note(
            f"All algorithm state was reset in round {number}, and the model kept. "
            "The result differs a little from an unbroken run's."
        )

    def _adopt(self, number: int, record: ArrayRecord) -> dict[str, float] | None:
        """Take the new model if it works, and return its metrics on the server's test set."""
        model, last_good = self._model, self._model.record
        model.adopt(record)
        logits = labels = None
        if model.test and self._is_due(number):
            logits, labels = model.outputs(model.test)
        if not (model.is_finite_on_a_probe() if logits is None else np.isfinite(logits).all()):
            model.adopt(last_good)
            accepted = self._books.accepted
            worst = max(accepted, key=lambda name: accepted[name].get("loss", 0.0))
            raise RunError(
                f"Training diverged in round {number}: the model's outputs overflow "
                f"(the highest loss was at {worst})."
            )
        if logits is None or labels is None:
            return None
        return metrics_of(bin_sums(softmax(logits), labels, self._config.evaluation.bins))
