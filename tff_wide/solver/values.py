"""What the solver's server and clients hold and send."""

from typing import NamedTuple

from tff_wide.backend import tf


class Rows(NamedTuple):
    """A client's φ, its targets, and the factor on each row's loss. None of it is sent."""

    phi: tf.Tensor
    y: tf.Tensor
    factors: tf.Tensor


class Sent(NamedTuple):
    """From the server: W, the penalty on each block of V_c, and W's covariance if V_c has any."""

    weights: tf.Tensor
    own_penalties: tf.Tensor
    covariance: tf.Tensor


class Sums(NamedTuple):
    """From a client, with its V_c at its best. No shape depends on its rows.

    Attributes:
        hessian, gradient: Of its penalized loss by W, with V_c eliminated.
        loss, rows: Summed over its rows, and their number.
        squares, freedom: For each block of V_c, ‖V‖² and its effective number of parameters.
    """

    hessian: tf.Tensor
    gradient: tf.Tensor
    loss: tf.Tensor
    rows: tf.Tensor
    squares: tf.Tensor
    freedom: tf.Tensor


class Point(NamedTuple):
    """A W that the clients have judged, with those of their `Sums` that make the objective."""

    weights: tf.Tensor
    loss: tf.Tensor
    squares: tf.Tensor


class State(NamedTuple):
    """At the server.

    Attributes:
        penalties: On each block of W.
        last: The last point that was no worse than the one before.
        freedom: The effective number of parameters of each block, those of W first.
        variance: Of the targets, as the first guess of the residuals'.
        change: How far the last round moved the objective or any block's freedom.
    """

    sent: Sent
    penalties: tf.Tensor
    last: Point
    freedom: tf.Tensor
    variance: tf.Tensor
    change: tf.Tensor
