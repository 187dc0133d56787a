import pytest
from rig import final_weight, quadratic_grid, values

from nucfl.strategies import NUCFL, FedAvg, FedDyn, FedProx, Scaffold

PAIR = [(1.0, 0.0, 10), (3.0, 4.0, 10)]
UNEQUAL = [(1.0, 0.0, 10), (3.0, 4.0, 30), (2.0, -1.0, 20), (0.5, 6.0, 40)]
OPTIMUM = sum(a * b * n for a, b, n in UNEQUAL) / sum(a * n for a, _, n in UNEQUAL)
ONLY_TRAIN = {"fraction_evaluate": 0}


def test_fedavg_misses_the_joint_optimum_of_the_quadratic_pair():
    pulls = [1 - (1 - 0.05 * curvature) ** 10 for curvature, _, _ in PAIR]
    settled = final_weight(FedAvg(**ONLY_TRAIN), quadratic_grid(PAIR), 30)
    assert settled == pytest.approx(4 * pulls[1] / sum(pulls))
    assert settled == pytest.approx(2.667, abs=1e-3)


@pytest.mark.parametrize("make", [Scaffold, lambda **options: FedDyn(alpha=1, **options)])
def test_corrected_algorithms_reach_it(make):
    weight = final_weight(NUCFL(make(**ONLY_TRAIN)), quadratic_grid(PAIR), 40)
    assert weight == pytest.approx(3, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Scaffold, lambda **options: FedDyn(alpha=2, **options)])
def test_they_reach_it_with_momentum_unequal_sites_and_partial_participation(make):
    grid = quadratic_grid(UNEQUAL, lr=0.005, momentum=0.9)
    weight = final_weight(make(fraction_train=0.5, **ONLY_TRAIN), grid, 120)
    assert weight == pytest.approx(OPTIMUM, abs=1e-3)


def own_control(state):
    latest = max(state, key=lambda key: int(key.rpartition(".")[2]))
    return values(state[latest])["control"].item()


def test_scaffold_controls_start_at_zero():
    seen = []
    final_weight(Scaffold(**ONLY_TRAIN), quadratic_grid(PAIR, seen=seen), 1)
    assert values(seen[0][0].content["nucfl-extra.control"])["w"].item() == 0
    assert [own_control(state) for *_, state in seen] == pytest.approx([0, -6.425], abs=1e-3)


def test_the_servers_control_is_the_mean_of_all_sites_when_two_of_four_are_sampled():
    seen = []
    sites = [(a, b, 10) for a, b, _ in UNEQUAL]
    final_weight(Scaffold(fraction_train=0.5, **ONLY_TRAIN), quadratic_grid(sites, seen=seen), 8)
    controls = {}
    for pair in zip(seen[::2], seen[1::2], strict=True):
        sent = values(pair[0][0].content["nucfl-extra.control"])["w"].item()
        assert sent == pytest.approx(sum(controls.values()) / 4)
        controls |= {m.metadata.dst_node_id: own_control(state) for m, _, state in pair}
    assert len(controls) == 4


def test_a_constant_gradient_becomes_the_control_under_momentum():
    seen = []
    grid = quadratic_grid([(1e-9, -7e9, 5)] * 2, momentum=0.9, seen=seen)
    final_weight(Scaffold(**ONLY_TRAIN), grid, 1)
    assert own_control(seen[0][2]) == pytest.approx(7)


def test_feddyn_first_moves_twice_the_mean_displacement():
    seen = []
    weight = final_weight(FedDyn(**ONLY_TRAIN), quadratic_grid(PAIR, seen=seen), 1)
    assert weight == pytest.approx(sum(values(c["arrays"])["w"].item() for _, c, _ in seen))


def test_fedprox_settles_at_its_proximal_point():
    grid = quadratic_grid([(3.0, 4.0, 10)] * 2, steps=200)
    assert final_weight(FedProx(mu=1, **ONLY_TRAIN), grid, 1) == pytest.approx(3 * 4 / (3 + 1))


def test_a_strategy_can_be_started_again():
    strategy = Scaffold(**ONLY_TRAIN)
    first, second = (final_weight(strategy, quadratic_grid(PAIR), 3) for _ in range(2))
    assert first == second
