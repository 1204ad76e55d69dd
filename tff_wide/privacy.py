"""A private run's budget: how much noise it takes, where that comes from, and what it promises."""

import functools
import hashlib
import logging
import math
import secrets
from typing import NamedTuple

import numpy as np

from tff_wide.data import FederatedData, batch_sizes, cohort, cohort_size, step_counts
from tff_wide.errors import UserError
from tff_wide.settings import TrainingSettings

NO_GUARANTEE = "A personal model is fine-tuned without noise, so it has no privacy guarantee."
# Of Rényi's divergence: a fifth of the library's own, which give nearly the same ε much sooner.
_ORDERS = (1.2, 1.5, 1.8, 2, 2.3, 2.6, 3, 3.5, 4, 4.5, 5, 5.5, *range(6, 21), *range(22, 64, 3))
_ORDERS_OF_SMALL_BUDGETS = (128, 256, 512, 1024)
_ORDERS_OF_LARGE_BUDGETS = (1.1, 1.3, 1.4, 1.6, 1.7, 1.9, 2.1, 2.2)
_LEAST_NOISE, _MOST_NOISE = 0.01, 1e6
# dp-accounting warns of each order that it leaves out, which only makes its bound safer.
logging.getLogger("absl").addFilter(lambda record: "_compute_log_a_frac" not in str(record.msg))


class Account(NamedTuple):
    """An entry for each client, or under the unit `client` one for all."""

    noise_multipliers: list[float]
    sampling_rates: list[float]
    steps: list[int]


def account(data: FederatedData, settings: TrainingSettings) -> Account:
    """For the steps that the run will take."""
    if settings.protects == "client":
        rates = np.array([cohort_size(data, settings) / np.count_nonzero(data.sizes)])
        steps = np.array([settings.rounds])
    else:
        rates = batch_sizes(data, settings) / np.maximum(data.sizes, 1)
        cohorts = [cohort(data, settings, r) for r in range(1, settings.rounds + 1)]
        turns = np.bincount(np.concatenate(cohorts), minlength=data.clients)
        steps = turns * step_counts(data, settings)
    pairs = zip(rates.tolist(), steps.tolist(), strict=True)
    noise = [noise_multiplier(*pair, settings.epsilon, settings.delta) for pair in pairs]
    return Account(noise, rates.tolist(), steps.tolist())


@functools.lru_cache(100_000)
def noise_multiplier(rate: float, steps: int, epsilon: float, delta: float) -> float:
    """The least, to 0.1%, with which so many Poisson samples stay within the budget."""
    import dp_accounting  # only now, as both are slow to load
    import scipy.optimize

    orders = _ORDERS + _ORDERS_OF_SMALL_BUDGETS * (epsilon < 2 * math.log(1 / delta) / _ORDERS[-1])
    orders += _ORDERS_OF_LARGE_BUDGETS * (epsilon > math.log(1 / delta))

    @functools.cache
    def excess(log_noise: float) -> float:
        step = dp_accounting.GaussianDpEvent(math.exp(log_noise))
        accountant = dp_accounting.rdp.RdpAccountant(orders)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, step), steps)
        return math.log(max(accountant.get_epsilon(delta), 1e-300) / epsilon)

    if not steps:
        return 0.0
    low = high = math.log(0.5 + rate * math.sqrt(2 * steps * math.log(1 / delta)) / epsilon)
    while excess(high) > 0:
        low, high = high, high + 0.5
        if high > math.log(_MOST_NOISE):
            raise UserError(f"No noise can be shown to give --epsilon={epsilon:g}. Raise it.")
    while excess(low) <= 0:
        low, high = low - 0.5, low
        if high < math.log(_LEAST_NOISE):
            return math.exp(high)
    root = scipy.optimize.brentq(excess, low, high, xtol=4e-4)
    return math.exp(root + 5e-4)


def room_for(expected: int, population: int) -> int:
    """A size that a Poisson sample exceeds less than once in 10¹³ draws."""
    return min(math.ceil(expected + 8 * math.sqrt(expected) + 10), population)


def new_secret(settings: TrainingSettings) -> bytes:
    """256 bits from the operating system, or from `--noise_seed`."""
    if settings.noise_seed is None:
        return secrets.token_bytes(32)
    return hashlib.sha256(f"{settings.noise_seed} {settings.seed}".encode()).digest()


def generator(secret: bytes, *position: object) -> np.random.Generator:
    """Its draws tell nothing of the secret, nor of those at another position."""
    key = hashlib.blake2b(" ".join(map(str, position)).encode(), key=secret).digest()
    return np.random.default_rng(int.from_bytes(key))


def seeds(rng: np.random.Generator) -> np.ndarray:
    """128 bits for `tf.random.stateless_*`."""
    return rng.integers(-(2**63), 2**63, size=2, dtype=np.int64)


def statement(data: FederatedData, settings: TrainingSettings) -> str:
    """The paragraph that goes with the model."""
    budget = f"ε = {settings.epsilon:g} and δ = {settings.delta:g} for each {settings.privacy_unit}"
    if settings.noise_seed is not None:
        return (
            "This model has no privacy guarantee: its noise comes from --noise_seed, so it can be "
            f"repeated. It only measures what {budget} would cost."
        )
    whose = "The shared model" if settings.personalizes else "This model"
    said, units = [f"{whose} is differentially private, with {budget}."], data.sizes.max()
    if settings.protects == "client":
        units = np.count_nonzero(data.sizes)
        said += ["The server added noise to protect each client as a whole, and must be trusted."]
    elif settings.method.pools:
        said += ["The rows were pooled, so whoever trained it must be trusted."]
    else:
        said += ["Each client added noise to protect each of its rows, from the server too."]
    said += ["A person with several rows is protected less."] * (settings.protects == "example")
    said += [f"This δ is weak, as it is not under 1/{units:,}."] * int(settings.delta * units >= 1)
    said.append(
        "The guarantee is for the training rows. Outside it are the names of the classes, the "
        "choice of the input columns, the clients' sizes, the choice of any held-out rows, the "
        "run's metrics and other files, and any search for a rate or other settings. Each further "
        "run on the same rows spends a budget of its own."
    )
    return " ".join(said + [NO_GUARANTEE] * settings.personalizes)
