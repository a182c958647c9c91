"""Sparse Gaussian-process regression, as users see it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pcode.errors import InputError, require
from pcode.gp import storage
from pcode.gp.all_reduce import AllReduce
from pcode.gp.arrays import as_array, as_count, as_key, as_matrix, as_positive, as_tensor, known_names, plain
from pcode.gp.bound import LATENT, Bound, Evaluation
from pcode.gp.data import Data, given_inducing, inducing_rows
from pcode.gp.fitting import UNCONSTRAINED, Fit, Search
from pcode.gp.gossip import Gossip, GossipSum
from pcode.gp.kernels import RBF, Kernel, kernel_for
from pcode.gp.methods import METHODS
from pcode.gp.posterior import Basis, FailedEvaluation, Parameters, Posterior, Sums
from pcode.gp.ranks import Ranks


class SparseGP:
    """Regression of Y (N × P, or flat) on X (N × D, or flat) through inducing inputs Z, in float64.

    Z: M × D. Without it, `num_inducing` rows of X (10 by default) are drawn with `seed`.
    kernel: by default an RBF with a lengthscale for each input.
    method: "vardtc" or "fitc".
    X_variance: makes the inputs uncertain: one number, one for each input, or one for each entry of X.
    prior: puts N(0, I) on uncertain inputs. X and X_variance then become parameters, as in a Bayesian GPLVM.
    normalize: fit Y less its mean and over its deviation. Predictions are mapped back.
    fixed: names of parameters that `fit` leaves alone.
    comm: an mpi4py communicator. Every rank passes all rows, or with `divided` only its own. Rank 0's parameters hold.
    gossip: a `Gossip`, to add up over a graph in place of all-reduce.

    All ranks must construct the model, and call `gradients`, `fit`, `set_parameters` and `set_data`, together.
    Nothing else communicates.

    >>> X = np.linspace(0, 6, 50)
    >>> gp = SparseGP(X, np.sin(X), Z=X[::7], noise_variance=1e-3)
    >>> mean, variance = gp.predict([np.pi / 2])
    >>> round(mean.item(), 1)
    1.0
    """

    _now: Evaluation
    _bound: Bound | None  # None in a loaded model

    def __init__(
        self,
        X: Any,
        Y: Any,
        Z: Any = None,
        kernel: Kernel | None = None,
        noise_variance: float = 1.0,
        method: str = "vardtc",
        X_variance: Any = None,
        comm: Any = None,
        *,
        num_inducing: int | None = None,
        prior: bool = False,
        normalize: bool = False,
        fixed: str | Iterable[str] = (),
        divided: bool = False,
        gossip: Gossip | None = None,
        seed: int = 0,
    ) -> None:
        ranks = Ranks(comm)
        divided, prior, normalize, seed, draws_Z = ranks.from_first((divided, prior, normalize, seed, Z is None))
        adder = _adder(ranks, gossip, seed)
        data = Data(X, Y, X_variance, divided, ranks, adder.n)
        if draws_Z:
            Z, num_inducing = data.rows_of_X(ranks.gather(lambda: inducing_rows(data.N, num_inducing, seed))[0]), None

        def checked() -> tuple[Kernel, dict[str, Any], str, list[str]]:
            require(str(method).lower() in METHODS, f"method must be 'vardtc' or 'fitc', not {method!r}.")
            chosen, noise = kernel_for(kernel, data.D), as_positive(noise_variance, "noise_variance")
            values = chosen.parameters | {"noise_variance": noise, "Z": given_inducing(Z, num_inducing, data.D)}
            return chosen, values, method.lower(), known_names(fixed, [*values, *(LATENT if prior else ())], "fixed")

        leading: Any = ranks.gather(lambda: None if ranks.rank else checked())[0]  # the others may have passed no Z
        self._kernel, values, self._method, self._fixed = leading
        self._jitter = METHODS[self._method].jitter
        self._normaliser = data.measure() if normalize else None
        self._attach({name: as_tensor(value) for name, value in values.items()}, data, adder, prior)

    def log_likelihood(self) -> float:
        """F, over all rows and outputs. With `normalize`, that of the normalised Y."""
        return self._now.posterior.F

    def gradients(self) -> dict[str, Any]:
        """∂F by each of `parameters`, untransformed and fixed ones included."""
        return {name: plain(value) for name, value in self._with_data().gradients(self._now).items()}

    def fit(self, max_evaluations: int = 3000) -> Fit:
        """Maximise F by L-BFGS, and keep the best point seen."""
        bound = self._with_data()
        budget = bound.adder.ranks.gather(lambda: as_count(max_evaluations, "max_evaluations"))[0]
        is_varied = any(bound.adder.ranks.gather(lambda: bool(bound.data.own.Y.any())))
        reason = "The target is constant, so F grows for ever as the noise shrinks"
        require(is_varied or "noise_variance" in self._fixed, f"{reason}. Choose another, or fix noise_variance.")
        search = Search(bound, self._now, self._fixed, budget)
        try:
            return search.run()
        finally:
            self._now = search.best

    def predict(self, X: Any, noise: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of a new observation, both shaped as Y was. Without `noise`, of the latent function."""
        posterior = self._now.posterior
        mean, variance = map(plain, posterior.predict(as_tensor(as_matrix(X, "X", posterior.basis.Z.shape[1]))))
        variance = np.repeat(variance[:, None], mean.shape[1], axis=1) + (self.noise_variance if noise else 0)
        if scaling := self._normaliser:
            mean, variance = mean * scaling.deviation + scaling.mean, variance * scaling.deviation**2
        return (mean[:, 0], variance[:, 0]) if self._is_flat else (mean, variance)

    @property
    def parameters(self) -> dict[str, Any]:
        """Copies of the kernel's parameters, `noise_variance` and `Z`; under the prior, of `X` and `X_variance` too."""
        return {name: plain(value) for name, value in self._now.theta.items()}

    @property
    def kernel(self) -> Kernel:
        return self._kernel._at({name: plain(self._now.theta[name]) for name in self._kernel.parameters})

    @property
    def noise_variance(self) -> float:
        return plain(self._now.theta["noise_variance"])

    @property
    def Z(self) -> np.ndarray:
        return plain(self._now.theta["Z"])

    @property
    def bits_transmitted(self) -> int:
        """What all nodes have sent to add up sums and gradients, since the model was given its data."""
        return self._bound.adder.bits if self._bound else 0

    @property
    def rounds(self) -> int:
        return self._bound.adder.rounds if self._bound else 0

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Change some of `parameters`, and evaluate F there."""
        bound, theta = self._with_data(), self._now.theta

        def checked() -> dict[str, np.ndarray]:
            arrays = {name: as_array(values[name], name) for name in known_names(values, theta, "set_parameters")}
            for name, array in arrays.items():
                shape = tuple(theta[name].shape)
                require(array.shape == shape, f"{name} must keep its shape {shape}, but has {array.shape}.")
                require(name in UNCONSTRAINED or (array > 0).all(), f"{name} must be positive.")
            return arrays

        changes = bound.adder.ranks.gather(checked)[0]
        self._now = _evaluated(bound, theta | {name: as_tensor(array) for name, array in changes.items()})

    def set_data(
        self,
        X: Any,
        Y: Any,
        X_variance: Any = None,
        comm: Any = None,
        *,
        prior: bool = False,
        divided: bool = False,
        gossip: Gossip | None = None,
    ) -> None:
        """Give the model data, on any number of ranks, as a loaded one needs to go on fitting. The normaliser stays."""
        ranks = Ranks(comm)
        divided, prior, record = ranks.from_first((divided, prior, self._record()))
        adder = _adder(ranks, gossip, 0)
        data = Data(X, Y, X_variance, divided, ranks, adder.n)
        D, P = record.Z.shape[1], record.C.shape[1]
        require((data.D, data.P) == (D, P), f"The model has {D} input(s) and {P} output(s), which X and Y must match.")
        fresh = restored(record)
        fresh._attach(fresh._now.theta, data, adder, prior)
        vars(self).update(vars(fresh))

    def save(self, path: str | os.PathLike) -> None:
        """Write the parameters and the sums: never the communicator, nor the rows."""
        storage.write(Path(path).expanduser(), self._record())

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self._record(),)

    def _attach(self, theta: Parameters, data: Data, adder: AllReduce | GossipSum, prior: bool) -> None:
        if data.own.S is not None:
            require(self._method == "vardtc", "FITC cannot take uncertain inputs. Use 'vardtc', or no X_variance.")
            require(type(self._kernel) is RBF, f"Uncertain inputs need a plain RBF kernel, not {self._kernel}.")
        if prior:
            S = None if data.own.S is None else data.joined(data.own.S)
            if S is None or not (S > 0).all():
                raise InputError("The prior needs an X_variance above 0 for every entry of X.")
            theta = theta | {"X": data.joined(data.own.X), "X_variance": S}
        if self._normaliser:
            data.normalise(self._normaliser)
        self._bound = Bound(self._kernel, METHODS[self._method], self._jitter, data, adder)
        self._now, self._is_flat = _evaluated(self._bound, theta), data.is_flat

    def _with_data(self) -> Bound:
        if self._bound is None:
            raise InputError("A loaded model holds no data. Give it some with set_data(X, Y).")
        return self._bound

    def _record(self) -> storage.Record:
        sums = self._now.posterior.sums
        settings = self._method, self._jitter, self._fixed, self._normaliser, self._is_flat
        return storage.Record(self.kernel, self.noise_variance, self.Z, *settings, *map(plain, vars(sums).values()))


def load(path: str | os.PathLike) -> SparseGP:
    """A saved model. It predicts as it did, without MPI."""
    return restored(storage.read(Path(path).expanduser())[0])


def restored(record: storage.Record) -> SparseGP:
    gp = object.__new__(SparseGP)
    gp._kernel, gp._method, gp._jitter, gp._fixed = record.kernel, record.method, record.jitter, record.fixed
    gp._normaliser, gp._is_flat, gp._bound = record.normaliser, record.is_flat, None
    values = record.kernel.parameters | {"noise_variance": record.noise_variance, "Z": record.Z}
    theta = {name: as_tensor(value) for name, value in values.items()}
    sums = Sums(*map(as_tensor, (record.A, record.C, record.h)))
    gp._now = Evaluation(theta, Posterior(Basis.at(record.kernel, theta, record.jitter), sums), [], [])
    return gp


def _adder(ranks: Ranks, gossip: Gossip | None, seed: int) -> AllReduce | GossipSum:
    def build() -> AllReduce | GossipSum:
        require(gossip is None or isinstance(gossip, Gossip), "gossip must be one such as pcode.gp.Gossip('ring', 8).")
        key = as_key(seed)
        return AllReduce(ranks) if gossip is None else GossipSum(gossip, ranks, key)

    adder = ranks.each(build)
    require(len(set(ranks.gather(lambda: (adder.is_exact, adder.n)))) == 1, "Every rank must pass the same gossip.")
    return adder


def _evaluated(bound: Bound, theta: Parameters) -> Evaluation:
    try:
        return bound.evaluate(theta)
    except FailedEvaluation as error:
        remedy = "Scale X and Y to about 1, or raise noise_variance" + (
            "" if bound.adder.is_exact else ", or gossip on"
        )
        raise FailedEvaluation(f"F cannot be computed at these parameters: {error}. {remedy}.") from None
