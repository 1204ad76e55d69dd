"""A client's arithmetic: it solves for its own part, and eliminates that from what it sends."""

import numpy as np

from tff_wide.backend import tf
from tff_wide.solver.design import Design
from tff_wide.solver.values import Rows, Sent, Sums

_MOST_STEPS, _SETTLED = 50, 1e-14
_LENGTHS = [2.0**-halvings for halvings in range(0, 24, 2)]  # of a step, of which the best is taken


def sums(design: Design, sent: Sent, rows: Rows) -> Sums:
    """The client's terms of Newton's system for W, by the Schur complement of V_c's block."""
    own, phi, count = own_part(design, sent, rows), rows.phi, design.own * design.columns
    f = phi @ _matrix(design, sent.weights) + phi[:, : design.own] @ _matrix(design, own)
    gradient, hessian = _derivatives(design, phi, f, rows)
    blocks, freedom = tf.constant(design.own_blocks), tf.zeros([count], tf.float64)
    if count:
        penalties = tf.linalg.matvec(blocks, sent.own_penalties)
        inverse = tf.linalg.inv(hessian[:count, :count] + tf.linalg.diag(penalties))
        response = inverse @ hessian[:count]  # how far V_c gives way when W moves
        gradient -= tf.linalg.matvec(response, gradient[:count] + penalties * own, transpose_a=True)
        hessian -= tf.matmul(hessian[:count], response, transpose_a=True)
        of_w = tf.reduce_sum((response @ sent.covariance) * response, axis=1)
        freedom = 1 - penalties * (tf.linalg.diag_part(inverse) + of_w)
    by_block = (tf.linalg.matvec(blocks, v, transpose_a=True) for v in (own * own, freedom))
    count_of_rows = tf.cast(tf.shape(phi)[0], tf.float64)
    return Sums(hessian, gradient, _loss(design, f, rows), count_of_rows, *by_block)


def own_part(design: Design, sent: Sent, rows: Rows) -> tf.Tensor:
    """The V_c that minimizes the client's penalized loss at this W."""
    start = tf.zeros([design.own * design.columns], tf.float64)
    if not design.own:
        return start
    shared, psi = rows.phi @ _matrix(design, sent.weights), rows.phi[:, : design.own]
    penalties = tf.linalg.matvec(tf.constant(design.own_blocks), sent.own_penalties)

    def step(own: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        f = shared + psi @ _matrix(design, own)
        gradient, hessian = _derivatives(design, psi, f, rows)
        gradient += penalties * own
        hessian += tf.linalg.diag(penalties)
        change = -tf.linalg.solve(hessian, gradient[:, tf.newaxis])[:, 0]
        gain = -tf.tensordot(gradient, change, 1)
        if not design.softmax:
            return own + change, gain

        def best_length() -> tf.Tensor:
            lengths = tf.constant(_LENGTHS, tf.float64)[:, tf.newaxis]
            tried = f + lengths[:, :, tf.newaxis] * (psi @ _matrix(design, change))
            sizes = tf.reduce_sum(penalties * (own + lengths * change) ** 2, axis=1)
            return lengths[tf.argmin(_loss(design, tried, rows) + sizes / 2), 0]

        # Near the optimum a whole step is safe, and rounding would choose among the lengths.
        length = tf.cond(gain > 0.01, best_length, lambda: tf.constant(1, tf.float64))
        return own + length * change, gain

    state = start, tf.constant(1, tf.float64)
    if not design.softmax:
        return step(*state)[0]
    return tf.while_loop(
        lambda _, gain: gain > _SETTLED, step, state, maximum_iterations=_MOST_STEPS
    )[0]


def _matrix(design: Design, flat: tf.Tensor) -> tf.Tensor:
    return tf.reshape(flat, [flat.shape[0] // design.columns, design.columns])


def _loss(design: Design, f: tf.Tensor, rows: Rows) -> tf.Tensor:
    """The sum over the rows, for f [..., rows, columns]."""
    outputs = f @ tf.constant(design.to_outputs)
    terms = -rows.y * tf.nn.log_softmax(outputs) if design.softmax else (outputs - rows.y) ** 2 / 2
    return tf.reduce_sum(rows.factors[:, tf.newaxis] * terms, axis=[-2, -1])


def _derivatives(
    design: Design, features: tf.Tensor, f: tf.Tensor, rows: Rows
) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradient and the Hessian of the summed loss, by the weights of some features."""
    basis, factors, columns = tf.constant(design.to_outputs), rows.factors[:, None], design.columns
    expected = tf.nn.softmax(f @ basis) if design.softmax else f
    residuals = factors * tf.matmul(expected - rows.y, basis, transpose_b=True)
    gradient = tf.reshape(tf.matmul(features, residuals, transpose_a=True), [-1])

    def gram(curvatures: tf.Tensor) -> tf.Tensor:
        return tf.matmul(features * (factors * curvatures), features, transpose_a=True)

    if design.softmax:  # each row's is the covariance of the basis under its probabilities
        apart = basis - tf.matmul(expected, basis, transpose_b=True)[:, :, tf.newaxis]
        curvatures = tf.matmul(apart * expected[:, tf.newaxis], apart, transpose_b=True)
        first, second = np.triu_indices(columns)
        pair_of = np.zeros((columns, columns), int)
        pair_of[first, second] = pair_of[second, first] = range(len(first))
        flat = tf.transpose(tf.reshape(curvatures, [-1, columns**2]))
        by_pair = tf.gather(flat, first * columns + second)
        grams = tf.gather(tf.map_fn(gram, by_pair[:, :, None], parallel_iterations=1), pair_of)
    else:
        grams = tf.reshape(tf.eye(columns, dtype=tf.float64), [-1, 1, 1]) * gram(1)
    width, size = features.shape[1], features.shape[1] * columns
    grams = tf.reshape(grams, [columns, columns, width, width])
    return gradient, tf.reshape(tf.transpose(grams, [2, 0, 3, 1]), [size, size])
