"""Training curves from the kernel."""

from absl import flags

import analysis
from analysis.sweeps import from_flags
from binaries.common import cli


def _flags(values: flags.FlagValues) -> None:
    text = "empirical (this network's), analytic (at this width) or limit (Eq. 19)."
    flags.DEFINE_enum("kernel", "empirical", ["empirical", "analytic", "limit"], text, values)


@cli.binary("predict", _flags, cli.settings_flags)
def main(values: flags.FlagValues) -> None:
    """Predicts the losses of FedAvg, centralized GD and Eq. 39 with no training.

    It needs --loss=mse and --batch_size=0. With no flag that chooses data, it takes the setting
    of Fig. 3 on the embedded digits.
    """
    settings = from_flags.theory_settings(cli.given_settings(values))
    folder = cli.output_dir(values)
    last = analysis.predict(settings, folder, kernel=values.kernel).iloc[-1]
    rate = f"η₀ = {settings.eta0:g}" if settings.eta0 else f"η = {settings.rate(1):g}"
    steps = f"τ = {settings.local_steps}"
    print(f"At round {settings.rounds}, {steps}, {rate}, {values.kernel} kernel:")
    for key, name in (("fedavg", "FedAvg"), ("centralized", "centralized GD"), ("flow", "Eq. 39")):
        train, test = last[f"{key}_train_loss"], last[f"{key}_test_loss"]
        print(f"  {name:16}train loss {train:<13.6g}test loss {test:.6g}")
    print("RMS distance of FedAvg's training outputs from centralized GD's:")
    if values.kernel != "limit":
        print(f"  at this width   {last['local_step_error']:.3g}")
    if (floor := last.get("limit_local_step_error")) is None:
        print("  at any width    unknown, as this model has no limit kernel")
    else:
        print(f"  at any width    {floor:.3g} (limit kernel; a lower τ or η₀ shrinks it)")
        print(
            "The figure for any width holds at a fixed η₀, so at the rate η₀/n. At a fixed rate η,"
            "\nη₀ = ηn grows with the width, and the figure does not apply."
        )
    print(f"Wrote prediction.csv and prediction.png in {folder}")


if __name__ == "__main__":
    main(None)
