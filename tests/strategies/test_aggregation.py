import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from flwr.serverapp.strategy import FedAdam, Strategy
from rig import configure, record, reply, values

from nucfl import InputError, RunError
from nucfl.strategies import NUCFL, FedAvg, FedDyn, FedNova, FedProx, Scaffold, algorithms
from nucfl.strategies.algorithm import Local, effective_steps


@pytest.mark.parametrize("steps, expected", [(1, 1), (2, 2.9), (4, 9.049), (80, 710.02)])
def test_effective_steps(steps, expected):
    assert effective_steps(steps, 0.9) == pytest.approx(expected, abs=1e-2)
    assert effective_steps(steps, 0) == steps


def test_fedprox_adds_mu_times_the_distance():
    gradient, local = torch.zeros(2), Local(torch.zeros(2), {}, {}, 1, 0.1)
    algorithms.FedProx(mu=0.1).correction(local)(gradient, torch.tensor([3.0, 4.0]))
    assert gradient.tolist() == pytest.approx([0.3, 0.4])


@pytest.mark.parametrize("make, expected", [(FedNova, 3.75), (FedAvg, 4.5)])
def test_fednova_normalises_by_steps(make, expected):
    strategy = make()
    first, second = configure(strategy, record(w=[0.0]), 2)
    replies = [reply(first, 5, steps=1.0, w=[1.0]), reply(second, 5, steps=4.0, w=[8.0])]
    assert values(strategy.aggregate_train(1, replies)[0])["w"] == pytest.approx([expected])


@pytest.mark.parametrize(
    "make", [FedAvg, FedProx, FedNova, Scaffold, FedDyn, lambda: NUCFL(FedAdam())]
)
def test_buffers_are_plainly_averaged_and_counters_copied(make):
    def arrays(weight, variance, count):
        buffers = {"bn.running_var": np.float32([variance]), "bn.num_batches_tracked": count}
        return {"w": np.float32([weight]), **buffers}

    strategy = make()
    assert isinstance(strategy, Strategy)
    first, second = configure(strategy, record(**arrays(0, 1, 0)), 2)
    replies = [
        reply(first, 5, 1.0, **arrays(1, 0.1, 7)),
        reply(second, 5, 4.0, **arrays(8, 0.3, 7)),
    ]
    if make is Scaffold:
        for message in replies:
            message.content["nucfl-extra.control-change"] = record(w=[0.0])
    result = values(strategy.aggregate_train(1, replies)[0])
    assert result["bn.running_var"] == pytest.approx([0.2])
    counter = result["bn.num_batches_tracked"]
    assert (counter.shape, counter.dtype, counter) == ((), np.int64, 7)
    assert result["w"].dtype == np.float32


BAD = {
    "NaN": lambda m: reply(m, 5, w=[np.nan, 0.0]),
    "shape": lambda m: reply(m, 5, w=[1.0]),
    "other names": lambda m: reply(m, 5, v=[1.0, 1.0]),
    "is -5": lambda m: reply(m, -5, w=[1.0, 1.0]),
    "is 0": lambda m: reply(m, 0, w=[1.0, 1.0]),
    "is 2.5": lambda m: reply(m, 2.5, w=[1.0, 1.0]),
    "numbers": lambda m: reply(m, 5, w=["a", "b"]),
    "out of memory": lambda m: Message(Error(2, "out of memory"), reply_to=m),
}


@pytest.mark.parametrize("reason", BAD)
@pytest.mark.parametrize("wrap", [FedAvg, lambda: NUCFL(FedAvg()), lambda: NUCFL(FedAdam())])
def test_a_bad_update_is_left_out_and_named(wrap, reason, caplog):
    results = []
    for with_bad in (True, False):
        strategy = wrap()
        bad, good = sorted(
            configure(strategy, record(w=[0.0, 0.0]), 2), key=lambda m: m.metadata.dst_node_id
        )
        replies = [BAD[reason](bad)] * with_bad + [reply(good, 10, w=[2.0, 3.0])]
        results.append(values(strategy.aggregate_train(1, replies)[0])["w"].tolist())
    assert results[0] == results[1] != [0, 0]
    assert "node 2" in caplog.text and reason in caplog.text


def test_no_examples_anywhere_is_an_error_and_changes_nothing():
    strategy = FedAvg()
    first, second = configure(strategy, record(w=[0.0]), 2)
    with pytest.raises(RunError, match="0 valid updates"):
        strategy.aggregate_train(1, [reply(first, 0, w=[1.0]), reply(second, 0, w=[2.0])])
    arrays, _ = strategy.aggregate_train(1, [reply(first, 0, w=[1.0]), reply(second, 10, w=[2.0])])
    assert values(arrays)["w"].tolist() == [2.0]


def test_a_client_without_the_algorithms_half_is_refused():
    strategy = Scaffold()
    replies = [reply(message, 5, w=[1.0]) for message in configure(strategy, record(w=[0.0]), 2)]
    with pytest.raises(RunError, match="Correction"):
        strategy.aggregate_train(1, replies)


def test_sampling_and_weights_do_not_depend_on_the_order_of_replies():
    outcomes = []
    for order in (1, -1):
        strategy = FedAvg(fraction_train=0.5, seed=3)
        messages = configure(strategy, record(w=np.zeros(500)), 6)
        nodes = [message.metadata.dst_node_id for message in messages]
        replies = [
            reply(message, node, w=np.random.default_rng(node).normal(size=500))
            for message, node in zip(messages, nodes, strict=True)
        ]
        outcomes.append((nodes, strategy.aggregate_train(1, replies[::order])[0]["w"].data))
    assert len(outcomes[0][0]) == 3
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("size", [1.0, 1e-12])
@pytest.mark.parametrize("inner", [FedAvg, FedNova, FedAdam])
def test_nucfl_broadcasts_the_mean_update_whatever_the_server_step(inner, size):
    strategy = NUCFL(inner())
    start = record(w=[0.0, 0.0], running_var=[1.0])
    first, second = configure(strategy, start, 2)
    assert "nucfl-previous-update" not in first.content
    replies = [
        reply(first, 10, 1.0, w=[-4 * size, 0.0], running_var=[5.0]),
        reply(second, 30, 9.0, w=[0.0, 4 * size], running_var=[5.0]),
    ]
    arrays, _ = strategy.aggregate_train(1, replies)
    sent = values(configure(strategy, arrays, 2, number=2)[0].content["nucfl-previous-update"])
    assert list(sent) == ["w"] and sent["w"].dtype == np.float16
    assert sent["w"] / sent["w"][0] == pytest.approx([1, -3], rel=2e-3) and sent["w"][0] > 0


def test_a_constant_weight_broadcasts_no_update():
    strategy = NUCFL(FedAvg(), weight=0.5)
    replies = [reply(m, 1, w=[1.0]) for m in configure(strategy, record(w=[0.0]), 2)]
    arrays, _ = strategy.aggregate_train(1, replies)
    assert list(configure(strategy, arrays, 2, number=2)[0].content.array_records) == ["arrays"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: FedProx(mu=-1),
        lambda: FedAvg(fraction_train=0),
        lambda: NUCFL(FedAvg(), weight="cosin"),
        lambda: NUCFL(FedAvg(), loss="focal"),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(InputError):
        make()


@pytest.mark.parametrize(
    "make", [lambda: FedNova(buffers=["b"]), lambda: NUCFL(FedAdam(), buffers=["b"])]
)
def test_named_buffers_are_averaged_while_the_weights_are_stepped(make):
    strategy = make()
    first, second = configure(strategy, record(w=[0.0], b=[0.0]), 2)
    replies = [reply(first, 5, 1.0, w=[1.0], b=[1.0]), reply(second, 5, 4.0, w=[8.0], b=[8.0])]
    result = values(strategy.aggregate_train(1, replies)[0])
    assert result["b"] == pytest.approx([4.5]) and result["w"] != pytest.approx([4.5])


def test_a_subclass_that_returns_a_plain_pair_still_works_under_nucfl():
    class Saving(FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return arrays, metrics

    strategy = NUCFL(Saving())
    replies = [reply(m, 1, w=[1.0]) for m in configure(strategy, record(w=[0.0]), 2)]
    arrays, _ = strategy.aggregate_train(1, replies)
    assert "nucfl-previous-update" in configure(strategy, arrays, 2, number=2)[0].content


def test_declarations_are_inherited_unless_the_hook_that_they_describe_is_replaced():
    class Tuned(algorithms.Scaffold):
        server_lr: float = 0.5

    class Folding:
        def fold(self, sums, update):
            sums.kept[update.slot] = update.weights

    class Mixed(Folding, Tuned):
        def gradient(self, backward, weights, gradient):
            backward(), backward()

    class Vouched(Mixed):
        additive = True

    assert Tuned.additive and Tuned.keeps_site_state and not Tuned.needs_two_gradients
    assert not Mixed.additive and Mixed.needs_two_gradients
    assert Vouched.additive and Vouched.needs_two_gradients
