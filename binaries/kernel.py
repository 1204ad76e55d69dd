"""The NTKs at initialization."""

from absl import flags

import analysis
from analysis.sweeps import from_flags
from binaries.common import cli


@cli.binary("kernel", cli.settings_flags)
def main(values: flags.FlagValues) -> None:
    """Computes the NTKs at initialization and checks the paper's assumptions.

    With no flag that chooses data, it takes the setting of Fig. 3 on the embedded digits.
    """
    folder = cli.output_dir(values)
    summary = analysis.kernel(from_flags.theory_settings(cli.given_settings(values)), folder)
    print(f"n = {summary['width']}, {summary['examples']} examples, η₀ = {summary['eta0']:g}")
    norm = summary["max_input_norm"]
    verdict = "holds" if norm <= 1 + 1e-6 else "fails"
    print(f"Assumption 3 {verdict}: the largest input norm is {norm:.4g}.")
    for kind, facts in summary["kernels"].items():
        verdict = "holds" if facts["full_rank"] else "fails, the kernel is singular"
        print(f"\n{kind} kernel: λ_max = {facts['lambda_max']:.4g}")
        print(f"  λ_min = {facts['lambda_min']:.4g} (Assumption 2 {verdict})")
        if facts["stable_eta0"]:
            limits = [f"{eta0:.3g}" if eta0 else "-" for eta0 in facts["client_stable_eta0"]]
            listed = ", ".join(limits[:20]) + (", ..." if len(limits) > 20 else "")
            print(f"  full-batch MSE descent is stable for η₀ < {facts['stable_eta0']:.4g}")
            print(f"  and at each client below: {listed}")
    print(f"\nWrote kernel.npz, kernel.json and spectrum.png in {folder}")


if __name__ == "__main__":
    main(None)
