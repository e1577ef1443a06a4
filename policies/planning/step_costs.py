"""The step time of every length of every drafter that has run, at any batch size.

    step = the target's pass over the tokens verified + tokens held × context
         + tokens prefilled × (prefill + the tokens before each × attention) + drafting

The pass has a slope of its own between each number of tokens and twice that, so it can bend either
way: a dense model's is flat and then rises, and a mixture of experts' rises and then levels. The
target's costs are shared by all settings, so one setting seen at two loads corrects the others.

Every cost is positive, so their logarithms are what is fitted, by Bayesian least squares. Priors
are shares of an idle step, which keeps this free of any time scale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import exp, hypot, log, sqrt

import numpy as np

from policies.planning.evidence import Evidence, alike, nearest
from policies.planning.forecasts import BATCHES, Array
from policies.planning.lengths import drafts_a_block, family, looks_up, varies_with_load
from policies.settings import Setting

_KNOTS = 2.0 ** np.arange(12)  # tokens at which a slope begins. The last goes on, and is prefill's.
_WIDTHS = np.append(np.diff(_KNOTS), np.inf)

# Medians, in idle steps. The first four are round figures between the dense model and the mixture
# in loadtests/step_times/h200.csv, and the others for the published MI300X sweeps as a whole.
_SLOPES = 0.08 / _KNOTS + 0.002  # for each token
_CONTEXT = 1e-5  # for each token held
_ATTENTION = 2e-7  # for each pair of a prefilled token and one before it
_SEQUENCE = 1e-3
_DRAFTER = 0.6  # whatever its length
_DRAFT_PASS, _BLOCK_TOKEN, _LOOKUP_TOKEN = 0.1, 0.06, 0.002  # for each token of its length
_DRAFTER_SHARE = 0.04  # of the target's cost: for a token drafted, held or prefilled

# Standard deviations of logarithms.
_UNSURE = 1.0  # of each of those medians
_SMOOTH = 2.5  # doublings over which slopes stay alike
_KINSHIP = 0.7  # the correlation between the costs of one target's drafters
_SCATTER = 0.04  # of a published setting's step, round its drafter's trend
_STEP_ERROR = 0.01  # of a step that was measured on many requests
_REQUEST_ERROR = 0.08  # of one request's
_MISFIT = 0.03  # between loads far apart; graph capture makes stairs, which this has not
_PREFILL_ERROR = 0.2
_CREDIBLE = 3.0  # standard errors, beyond which a measurement counts for less and less

_ROUNDS = 14  # of Gauss-Newton, each going part of the way, since a full step can overshoot
_STRIDE = 0.6

# The columns are the slopes, these four, four for each drafter, and one for each setting.
_IDLE, _HELD, _PAIRS, _EACH = range(len(_KNOTS), len(_KNOTS) + 4)
_TOP = len(_KNOTS) - 1


@dataclass(frozen=True, slots=True)
class StepCost:
    steps: Array  # seconds at each of BATCHES, with no context and no prefill
    context: float  # seconds for each token held
    prefill: float  # for each token
    error: float  # the standard error of the step time at the present load, as a share of it


class StepCosts:
    def __init__(
        self, evidence: Sequence[Evidence], verified: Mapping[Setting, float], batch: float
    ) -> None:
        """`verified` has the draft tokens in a step of every setting that will be asked about."""
        self._verified, self._batch = verified, batch
        drafters = dict.fromkeys(family(setting) for setting in verified if setting.speculates)
        self._drafters = {each: _EACH + 1 + 4 * at for at, each in enumerate(drafters)}
        self._costs = _EACH + 1 + 4 * len(drafters)
        self._settings = {each: self._costs + at for at, each in enumerate(verified)}
        self._fit(evidence)
        self._timed = {seen.setting for seen in evidence if alike(seen.batch, batch)}

    def of(self, setting: Setting, context: float, prefilled: float, depth: float) -> StepCost:
        """For sequences that hold `context` tokens, and each bring `prefilled` to a step."""
        batch, drafted = self._batch, self._verified[setting]
        usual = self._amounts(setting, drafted, batch, batch * context, batch * prefilled, depth)
        _, (gradient,) = self._predict(self._mean, usual[None], [setting])
        costs = np.exp(self._mean[: self._costs] + self._mean[self._settings[setting]])
        idle = self._amounts(setting, drafted, 0, 0, 0)
        return StepCost(
            self._amounts(setting, drafted, BATCHES, 0, 0) @ costs,
            float((self._amounts(setting, drafted, 0, 1, 0) - idle) @ costs),
            float((self._amounts(setting, drafted, 0, 0, 1, depth) - idle) @ costs),
            hypot(sqrt(max(gradient @ self._covariance @ gradient, 0.0)), self._misfit(setting)),
        )

    def _misfit(self, setting: Setting) -> float:
        """A trend that was far out for one length at this load may be as far out for the others."""
        if setting in self._timed:
            return 0.0
        kin = [self._settings[each] for each in self._timed if family(each) == family(setting)]
        return max(float(np.abs(self._mean[kin]).max(initial=0)) - _SCATTER, 0.0)

    def _amounts(
        self,
        setting: Setting,
        drafted: float,
        batch: float | Array,
        held: float,
        prefilled: float,
        depth: float = 0.0,
    ) -> Array:
        """How much of each cost a step has. With several batch sizes, a row for each."""
        batch = np.asarray(batch, dtype=float)
        amounts = np.zeros((*batch.shape, self._costs))
        amounts[..., :_IDLE] = np.clip(batch[..., None] * (1 + drafted) - _KNOTS, 0, _WIDTHS)
        amounts[..., _TOP] += prefilled
        amounts[..., _IDLE], amounts[..., _HELD], amounts[..., _EACH] = 1, held, batch
        amounts[..., _PAIRS] = prefilled * depth
        if at := self._drafters.get(family(setting)):
            amounts[..., at], amounts[..., at + 1] = 1, drafted
            amounts[..., at + 2] = batch * drafted + prefilled
            amounts[..., at + 3] = held * drafted
        return amounts

    def _predict(
        self, mean: Array, amounts: Array, settings: Sequence[Setting]
    ) -> tuple[Array, Array]:
        """The logarithm of each row's time, and its gradient."""
        parts = amounts * np.exp(mean[: self._costs])
        seconds, own = parts.sum(axis=1), [self._settings[setting] for setting in settings]
        gradient = np.zeros((len(amounts), len(mean)))
        gradient[:, : self._costs] = parts / seconds[:, None]
        gradient[range(len(amounts)), own] = 1
        return np.log(seconds) + mean[own], gradient

    def _fit(self, evidence: Sequence[Evidence]) -> None:
        """Each setting is believed at the load nearest to the present. Its other figures are
        dropped if they are far from what all the rest predict, since they may be out of date.
        """
        settings, *columns = zip(*self._facts(evidence), strict=True)
        amounts, times, errors = map(np.array, columns)
        believed = [nearest(evidence, setting, self._batch) for setting in set(settings)]
        trusted = np.zeros(len(times), dtype=bool)
        trusted[: len(evidence)] = [any(seen is each for each in believed) for seen in evidence]
        prior, covariance = self._prior()
        surprises = times - self._predict(prior, amounts, settings)[0]
        prior[: self._costs] += np.median(surprises[trusted])
        mean, noise, own = prior, errors**2, list(self._settings.values())
        for _ in range(_ROUNDS):
            predicted, gradient = self._predict(mean, amounts, settings)
            surprises = times - predicted + gradient @ (mean - prior)
            # A setting that departs far from its drafter's trend must not bend the others' costs.
            covariance[own, own] = np.maximum(np.abs(mean[own]) / 2, _SCATTER) ** 2
            spread = gradient @ covariance
            inverse = np.linalg.inv(spread @ gradient.T + np.diag(noise))
            expected = np.maximum(1 / inverse.diagonal() - noise, 0) + errors**2
            distance = np.abs(inverse @ surprises) / inverse.diagonal() / np.sqrt(expected)
            excess = np.clip(distance / _CREDIBLE, 1, 10) ** 6 - 1
            noise = errors**2 + np.where(trusted, 0, expected * excess)
            inverse = np.linalg.inv(spread @ gradient.T + np.diag(noise))
            mean = mean + np.clip(_STRIDE * (prior + spread.T @ inverse @ surprises - mean), -1, 1)
        self._mean, self._covariance = mean, covariance - spread.T @ inverse @ spread

    def _facts(self, evidence: Sequence[Evidence]) -> list[tuple[Setting, Array, float, float]]:
        """Each has the amounts, the logarithm of their time, and its standard error."""
        facts = []
        for seen in evidence:
            setting, drafted = seen.setting, self._verified[seen.setting]
            if varies_with_load(setting) and seen.drafted is not None:
                drafted = seen.drafted
            misfit = _MISFIT * min(seen.distance(self._batch), 2.0)
            error = hypot(_STEP_ERROR, _REQUEST_ERROR / sqrt(seen.requests + 1), misfit)
            load = seen.batch, seen.batch * seen.context, seen.prefilled, seen.depth
            facts.append((setting, self._amounts(setting, drafted, *load), log(seen.step), error))
        # Prefills that were timed at several loads repeat one error, so one a setting counts.
        for seen in {each.setting: each for each in evidence if each.prefill}.values():
            token, none = (
                self._amounts(seen.setting, 0, 0, 0, n, seen.timed_depth) for n in (1, 0)
            )
            facts.append((seen.setting, token - none, log(seen.prefill), _PREFILL_ERROR))
        return facts

    def _prior(self) -> tuple[Array, Array]:
        medians = [*_SLOPES, 1.0, _CONTEXT, _ATTENTION, _SEQUENCE]
        for drafter in self._drafters:
            share = _DRAFTER_SHARE / (10 if looks_up(drafter) else 1)
            medians += [_DRAFTER, _rise(drafter), share * _SLOPES[_TOP], share * _CONTEXT]
        mean = np.concatenate([np.log(medians), np.zeros(len(self._settings))])
        covariance = np.diag([_UNSURE**2] * self._costs + [_SCATTER**2] * len(self._settings))
        apart = np.abs(np.subtract.outer(range(_IDLE), range(_IDLE)))
        covariance[:_IDLE, :_IDLE] = _UNSURE**2 * exp(-1 / _SMOOTH) ** apart
        for offset in range(4):
            kin = [at + offset for drafter, at in self._drafters.items() if not looks_up(drafter)]
            covariance[np.ix_(kin, kin)] += _UNSURE**2 * _KINSHIP * (1 - np.eye(len(kin)))
        covariance[_IDLE, _IDLE] = 0
        covariance[: self._costs, : self._costs] += 4  # the idle step itself may be anything
        return mean, covariance


def _rise(drafter: Setting) -> float:
    if looks_up(drafter):
        return _LOOKUP_TOKEN
    return _BLOCK_TOKEN if drafts_a_block(drafter) else _DRAFT_PASS
