"""The server's arithmetic: Newton's step for W, and the penalties' update.

A block's penalty is the residual variance over the block's prior variance. The update of Fellner
and Schall takes the latter as the block's sum of squares over its effective number of parameters.
For a linear mixed model, its fixed point is the restricted maximum likelihood.
"""

import numpy as np

from tff_wide.backend import tf
from tff_wide.solver.design import Design
from tff_wide.solver.values import Point, Sent, State, Sums

_FIRST_PENALTY, _MOST_PENALTY = 1.0, 1e8
# Separable classes would drive a variance up for ever, and a lone class its intercept.
_LEAST_PENALTY = {True: 0.02, False: 1e-6}  # by whether the loss is a softmax's
_INTERCEPT_PENALTY = {True: 0.01, False: 1e-12}
_ROUNDING, _DAMPING, _LEAP = 1e-9, 1e-13, 10


def initial(design: Design, penalty: float, variance: float) -> State:
    """W = 0. `penalty` is that of all its blocks, unless they are estimated."""
    first = _INTERCEPT_PENALTY[design.softmax], _FIRST_PENALTY, _FIRST_PENALTY
    side, weights = design.size * (design.own > 0), np.zeros(design.size)
    state = State(
        Sent(weights, np.full(2, _FIRST_PENALTY), np.zeros((side, side))),
        penalties=np.array(first) if design.estimates else np.full(3, penalty),
        last=Point(weights, np.inf, np.zeros(2)),
        freedom=np.zeros(5),
        variance=variance,
        change=np.inf,
    )
    return tf.nest.map_structure(lambda value: tf.constant(value, tf.float64), state)


def update(design: Design, state: State, total: Sums) -> State:
    """Steps on from W; or, if the last step made the objective worse, takes half of that back."""
    here = Point(state.sent.weights, total.loss, total.squares)
    penalties = tf.linalg.matvec(tf.constant(design.shared_blocks), state.penalties)

    def objective(point: Point) -> tf.Tensor:
        own = tf.tensordot(state.sent.own_penalties, point.squares, 1)
        return point.loss + (tf.tensordot(penalties, point.weights**2, 1) + own) / 2

    def halved() -> State:
        return state._replace(
            sent=state.sent._replace(weights=(here.weights + state.last.weights) / 2)
        )

    is_no_worse = objective(here) <= (1 + _ROUNDING) * objective(state.last)
    return tf.cond(is_no_worse, lambda: _stepped(design, state, total, here), halved)


def _stepped(design: Design, state: State, total: Sums, here: Point) -> State:
    blocks = tf.constant(design.shared_blocks)
    weights, factor = _newton(total, here.weights, tf.linalg.matvec(blocks, state.penalties))
    covariance = tf.linalg.cholesky_solve(factor, tf.eye(design.size, dtype=tf.float64))
    squares, spread = (
        tf.linalg.matvec(blocks, values, transpose_a=True)
        for values in (weights**2, tf.linalg.diag_part(covariance))
    )
    shared_freedom = tf.reduce_sum(blocks, axis=0) - state.penalties * spread
    freedom, step = tf.concat([shared_freedom, total.freedom], 0), weights - here.weights
    curved = tf.tensordot(step, tf.linalg.matvec(total.hessian, step), 1)
    noise = tf.constant(1, tf.float64)
    if not design.softmax:
        errors = tf.nn.relu(2 * (total.loss + tf.tensordot(total.gradient, step, 1)) + curved)
        left = tf.nn.relu(total.rows * design.outputs - tf.reduce_sum(freedom))
        # One imagined row keeps a client with fewer rows than inputs from fitting its noise.
        noise = (errors + design.estimates * state.variance) / (left + design.estimates + _ROUNDING)
    wanted = noise * freedom / (tf.concat([squares, total.squares], 0) + 1e-300)
    wanted = tf.clip_by_value(wanted, _LEAST_PENALTY[design.softmax], _MOST_PENALTY)
    penalties = state.penalties
    if design.estimates:
        penalties = tf.concat([penalties[:1], wanted[1:3]], 0)
        weights, _ = _newton(total, here.weights, tf.linalg.matvec(blocks, penalties))
    # The clients' freedom rests on the last round's covariance, which a leap would outdate. And at
    # W = 0 their own parts hold all that they share, which says nothing of their spread.
    held = state.sent.own_penalties
    is_known = tf.math.is_finite(state.last.loss) & (total.freedom > 0)
    own_penalties = tf.where(
        is_known, tf.clip_by_value(wanted[3:], held / _LEAP, held * _LEAP), held
    )
    sent = Sent(weights, own_penalties, covariance if design.own else state.sent.covariance)
    moved = tf.reduce_max(tf.abs(freedom - state.freedom))
    change = tf.maximum(moved, tf.math.divide_no_nan(curved, noise))
    return State(sent, penalties, here, freedom, state.variance, change)


def _newton(total: Sums, weights: tf.Tensor, penalties: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The optimum of the quadratic that the sums describe, and its Hessian's Cholesky factor."""
    # The ridge only damps the step where rounding has left equal columns a negative curvature.
    ridge = penalties + _DAMPING * tf.linalg.diag_part(total.hessian)
    factor = tf.linalg.cholesky(total.hessian + tf.linalg.diag(ridge))
    gradient = (total.gradient + penalties * weights)[:, tf.newaxis]
    return weights - tf.linalg.cholesky_solve(factor, gradient)[:, 0], factor
