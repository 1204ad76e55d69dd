"""Our NTK against contracting tape.jacobian, with the threads that `kernel` uses."""

from collections.abc import Sequence

from absl import app

from analysis.theory.ntk import EmpiricalNTK
from benchmarks.compare import network_for
from benchmarks.timing import interleaved, noise, timed
from tff_wide import backend
from tff_wide.backend import tf
from tff_wide.settings import TrainingSettings


def main(_: Sequence[str]) -> None:
    backend.configure(None)
    data = noise((28, 28, 1), 100, outputs=1)
    network = network_for(TrainingSettings(width_factor=128), data)
    weights, ntk = network.initial_weights(), EmpiricalNTK(network)

    @tf.function
    def contracted(theta: tuple[tf.Tensor, ...], x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(theta)
            outputs = network.predict(weights._replace(trainable=theta), x)
        rows = [tf.reshape(part, [100, -1]) for part in tape.jacobian(outputs, theta)]
        return tf.add_n([tf.matmul(r, r, transpose_b=True) for r in rows]) / network.width

    sides = {
        "ours": timed(lambda: ntk(weights, data.x_train)),
        "plain": timed(lambda: contracted(weights.trainable, tf.constant(data.x_train))),
    }
    ms = interleaved(sides, repeats=7)
    print(
        f"NTK at width 1,024 on 100 inputs: {ms['ours']:.1f} ms, against {ms['plain']:,.0f} ms "
        f"for contracting tape.jacobian ({ms['plain'] / ms['ours']:.0f} times)."
    )


if __name__ == "__main__":
    app.run(main)
