"""Each kind of answer as the weighted arrays that a site masks, and their total as a filled sum."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, Message

from nucfl.client.gate import Job
from nucfl.config.sections import Config
from nucfl.core import Answer, Request
from nucfl.errors import RunError
from nucfl.privacy.secagg.bonawitz.encoding import Arrays, Kind, Layout, Section
from nucfl.privacy.secagg.bonawitz.site import Input
from nucfl.privacy.secagg.bonawitz.values import RefusedError
from nucfl.privacy.secagg.mode import WITHOUT_MASKS, masks_everything
from nucfl.protocol.answers import StatisticSum, Sum
from nucfl.protocol.records import (
    ARRAYS,
    CHANGE,
    EFFECTIVE_STEPS,
    EXAMPLES,
    EXTRA,
    KEEPS_STATE,
    UPDATE_NORM,
    from_record,
    records_of,
)
from nucfl.protocol.requests import BETA, LOSS, InputMoments, LocalTraining
from nucfl.strategies.algorithm import Sums, Update, Vector, effective_steps
from nucfl.strategies.updates import (
    DIVERGED_LOSS,
    ParameterLayout,
    UpdateSum,
    fold_update,
    split_update,
)

_WEIGHTS = "weights"
# Training magnifies a difference in a weight's last bit, so only long words repeat a plain run.
# Above this size, sending half as much matters more.
_MOST_EXACT_ENTRIES = 2**22
# The ring for a term by how far the sum has been widened: for a long word, and for a short one.
_KINDS: tuple[tuple[Kind, Kind], ...] = (
    ("change", "short-change"),
    ("vector", "short-vector"),
    ("wide", "wide"),
)
Details = Mapping[str, Mapping[str, float]]  # by site, where they travel without masks


@dataclass(frozen=True)
class Addends:
    """A statistic's arrays are masked as they are."""

    config: Config

    @property
    def widest(self) -> int:
        """How often a sum may be tried again in wider words, if a site's values do not fit."""
        return 0

    def encode(self, answer: Answer, job: Job) -> Input:
        """At the site: what to mask, and the details that may go beside it."""
        return Input({name: np.asarray(sums) for name, sums in answer.sums.items()})

    def read_details(self, total: Sum, site: str, reply: Message) -> Mapping[str, float]:
        """On the server: those details. ValueError if they leave the site out of the sum."""
        return {}

    def lay_out(self, total: Sum, sites: Sequence[str], widening: int) -> Layout:
        """On the server: the shapes and ranges of those arrays, when these sites are invited."""
        assert isinstance(total, StatisticSum)
        shapes = total.request.shapes(total.classes).items()
        return Layout(sections=tuple(Section(name=n, shape=s, kind="statistic") for n, s in shapes))

    def decode(self, total: Sum, arrays: Arrays, layout: Layout, sites: Details) -> None:
        """On the server: put the opened arrays into `total`. ValueError if they are impossible."""
        assert isinstance(total, StatisticSum)
        total.request.check(arrays, total.classes)
        total.sums, total.counted = arrays, list(sites)


class MomentAddends(Addends):
    """No site knows the common mean yet, so squares are about zero, and exact as fractions."""

    def encode(self, answer: Answer, job: Job) -> Input:
        rows = ([*map(Fraction, own)] for own in answer.sums["moments"].tolist())
        table = [
            [n, withheld, n * mean, squares + n * mean**2] for n, withheld, mean, squares in rows
        ]
        return Input({"rows": answer.sums["rows"], "moments": np.array(table, object)})

    def lay_out(self, total: Sum, sites: Sequence[str], widening: int) -> Layout:
        rows, moments = super().lay_out(total, sites, widening).sections
        return Layout(sections=(rows, moments.model_copy(update={"kind": "exact"})))

    def decode(self, total: Sum, arrays: Arrays, layout: Layout, sites: Details) -> None:
        table = []
        for count, withheld, summed, squares in arrays["moments"]:
            mean = summed / max(count, 1)
            table.append([count, withheld, mean, max(squares - count * mean**2, 0)])
        super().decode(total, arrays | {"moments": np.array(table, np.float64)}, layout, sites)


@dataclass
class _Terms(Sums):
    """Records what `fold` adds: the name of each sum, the site's term, and its weight."""

    terms: list[tuple[str, Vector, float]] = field(default_factory=list)

    def add(self, name: str, value: Vector | float, weight: float = 1.0) -> None:
        self.terms.append((name, np.asarray(value), weight))


class UpdateAddends(Addends):
    """The site runs the algorithm's `fold` itself, and masks each term of each sum.

    Buffers travel as changes, like the parameters. The terms' weights, beta and whether the site
    keeps state are added under the masks too, so that a reply needs nothing beside them.
    """

    @property
    def widest(self) -> int:
        """Each try tells the server something of one site's update. So where every sum is masked,
        the only one is that from the narrow words of 8-bit updates to the usual ones."""
        return self._is_narrow + (0 if masks_everything(self.config) else len(_KINDS) - 1)

    @property
    def _is_narrow(self) -> bool:
        return self.config.training.update_bits == 8

    def encode(self, answer: Answer, job: Job) -> Input:
        details, model = {key: float(value) for key, value in answer.details.items()}, job.model()
        if not details.get(LOSS, 0.0) <= DIVERGED_LOSS:  # a masked update cannot be taken out again
            raise RefusedError("diverged")
        sent = from_record(records_of(job.message.content, ArrayRecord)[ARRAYS])
        layout = ParameterLayout(sent, model.network.buffer_names)
        extras, is_change = dict(answer.records), CHANGE in answer.records
        trained = extras.pop(CHANGE if is_change else ARRAYS)
        update = Update(
            job.assignment().slot,
            int(details[EXAMPLES]),
            details[EFFECTIVE_STEPS],
            *split_update(layout.weights, layout.flatten(trained), is_change),
            {name.removeprefix(EXTRA): layout.flatten(own) for name, own in extras.items()},
        )
        fold_update(own := _Terms(), model.algorithm, update, layout, trained)
        arrays: Arrays = {
            _WEIGHTS: np.array([weight for *_, weight in own.terms], np.float64),
            # Where other sites' betas are open, a total would give away one that is withheld.
            BETA: np.array(details[BETA] * masks_everything(self.config)),
            KEEPS_STATE: np.array(details[KEEPS_STATE]),
        }
        weights = {}
        for index, (name, term, weight) in enumerate(own.terms):
            start = _sent_buffer(name, sent)
            arrays[f"{index} {name}"] = term if start is None else _subtract(term, start)
            weights[f"{index} {name}"] = weight
        for name, counter in own.counters.items():
            arrays[f"counter {name}"] = _subtract(counter, sent[name])
            weights[f"counter {name}"] = 1.0
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise RefusedError("diverged")
        norm = math.sqrt(np.einsum("i,i", update.change, update.change, dtype=np.float64))
        return Input(arrays, weights, {UPDATE_NORM: norm} | details)

    def read_details(self, total: Sum, site: str, reply: Message) -> Mapping[str, float]:
        assert isinstance(total, UpdateSum)
        metrics = total.read_metrics(site, reply)
        # A site of a few people withholds its norm.
        steps, norm = metrics.get(EFFECTIVE_STEPS, math.nan), metrics.get(UPDATE_NORM, 0.0)
        if not (0 < steps < math.inf and 0 <= norm < math.inf):
            raise ValueError("its reply has no usable number of steps, or an impossible norm")
        return metrics

    def lay_out(self, total: Sum, sites: Sequence[str], widening: int) -> Layout:
        """A term's weight may depend on the steps, which are not yet known."""
        assert isinstance(total, UpdateSum)
        examples = [total.cohort[site].examples or 1 for site in sites]
        training = self.config.training
        batches = training.epochs * math.ceil(max(examples) / training.batch_size)
        # By the fewest and the most steps, then by site, then by term.
        weights = np.abs(
            [
                [[weight for *_, weight in _foresee(total, rows, steps).terms] for rows in examples]
                for steps in (1, batches / (1 - training.momentum))
            ]
        )
        expected, level = _foresee(total, 1, 1), widening - self._is_narrow
        shapes = {_WEIGHTS: (len(expected.terms),), BETA: (), KEEPS_STATE: ()}
        sections = [Section(name=n, shape=shape, kind="statistic") for n, shape in shapes.items()]
        for index, (name, term, _) in enumerate(expected.terms):
            own = weights[:, :, index]
            # A change has a narrow range, but its few bits need a tight bound on the weights.
            is_change = term is expected.terms[0][1] and np.array_equal(*own)
            kind = _KINDS[max(level, not is_change)][term.size > _MOST_EXACT_ENTRIES]
            if level < 0 and term.shape == total.layout.weights.shape:
                # An algorithm's own sums add up over the rounds, and so would coarse words' noise.
                kind = "half-change" if is_change else "short-change"
            # Dividing by a power of two loses no digits.
            bound = 2.0 ** math.ceil(math.log2(own.max(0).sum() or 1))
            sections.append(
                Section(name=f"{index} {name}", shape=term.shape, kind=kind, total_weight=bound)
            )
        kind = _KINDS[max(level, 1)][0]
        sections += [
            Section(name=f"counter {name}", shape=own.shape, kind=kind, total_weight=len(sites))
            for name, own in expected.counters.items()
        ]
        return Layout(sections=tuple(sections))

    def decode(self, total: Sum, arrays: Arrays, layout: Layout, sites: Details) -> None:
        assert isinstance(total, UpdateSum)
        expected, sent, count = _foresee(total, 1, 1), total.layout.arrays, len(sites)
        if (keeping := float(arrays[KEEPS_STATE])) not in (0, count):
            raise RunError(f"With masks, all sites must keep state or none may. {WITHOUT_MASKS}")
        bounds = {section.name: section.total_weight for section in layout.sections}
        for index, (name, _, _) in enumerate(expected.terms):
            summed, weight = arrays[f"{index} {name}"], float(arrays[_WEIGHTS][index])
            if abs(weight) > 1.5 * bounds[f"{index} {name}"]:  # at twice, a sum could wrap around
                raise RunError(f"The weights for {name} are too large to mask. {WITHOUT_MASKS}")
            if (start := _sent_buffer(name, sent)) is not None:
                summed = summed + weight * start.astype(np.float64)
            total.sums.merge(Sums({name: summed}, {name: weight}))
        for name in expected.counters:
            change = self._share_out(arrays[f"counter {name}"], sites)
            total.sums.counters[name] = np.asarray(sent[name] + change, sent[name].dtype)
        total.mean_beta = None if any(sites.values()) else float(arrays[BETA]) / count
        for site in (site for site in sites if site in total.cohort):  # one may have left the run
            hidden = {EXAMPLES: total.cohort[site].examples or 0, KEEPS_STATE: keeping / count}
            total.count(site, sites[site] or hidden)

    def _share_out(self, summed: Vector, sites: Details) -> Vector:
        """The change in an integer buffer, which without masks is the first site's.

        Where the sites' steps and rows are known, that is also found for a buffer that counts one
        of them, as BatchNorm's does. Any other gets the mean.
        """
        whole, change = np.rint(summed).astype(np.int64), np.rint(summed / len(sites))
        if all(sites.values()):
            rows = [int(own[EXAMPLES]) for own in sites.values()]
            steps = [self._count_steps(own[EFFECTIVE_STEPS]) for own in sites.values()]
            for counts in (rows, steps):
                if not (whole % sum(counts)).any():
                    change = whole // sum(counts) * counts[0]
        return np.asarray(change, np.int64)

    def _count_steps(self, effective: float) -> int:
        weigh = partial(effective_steps, momentum=self.config.training.momentum)
        return bisect_left(range(2**40), effective - 0.5, lo=1, key=weigh)


def addends_of(request: Request, config: Config) -> Addends:
    special = {LocalTraining.name: UpdateAddends, InputMoments.name: MomentAddends}
    return special.get(request.name, Addends)(config)


def _foresee(total: UpdateSum, examples: int, steps: float) -> _Terms:
    """The terms that such a site will have, since `fold` is the only place that says.

    The model that was sent stands in for each vector.
    """
    layout, weights = total.layout, total.layout.weights
    extras = {name: weights.view() for name in total.algorithm.extras}
    update = Update(0, examples, steps, weights.view(), weights.view(), extras)
    fold_update(expected := _Terms(), total.algorithm, update, layout, layout.arrays)
    return expected


def _sent_buffer(total: str, sent: Arrays) -> Vector | None:
    return sent.get(total.removeprefix("buffer ")) if total.startswith("buffer ") else None


def _subtract(buffer: Vector, sent: Vector) -> Vector:
    """A buffer such as an attention mask may hold infinity or NaN, where it was sent so."""
    with np.errstate(invalid="ignore"):
        change = buffer.astype(np.float64) - sent
    return np.where((buffer == sent) | np.isnan(sent), 0.0, change)
