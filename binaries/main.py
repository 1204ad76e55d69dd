"""The `tff-wide` command, which hands over to one of the binaries."""

import importlib
import sys

from binaries.common import cli

COMMANDS = {
    "study": "from your data to an answer: which model for each client, and how wide?",
    "demo": "a study of the embedded digits, and the paper's story in small",
    "apply": "a study's or a run's predictions for a file of rows",
    "export": "its model as one .onnx or .keras file",
    "train": "one run",
    "sweep": "a grid of runs times seeds",
    "report": "figures, tables and report.html from stored runs",
    "kernel": "NTKs at initialization, and the paper's assumptions",
    "predict": "FedAvg's and centralized GD's curves, with no training",
    "width_vs_heterogeneity": "Fig. 1: the non-IID gap against width",
    "scaled_learning_rate": "Fig. 2: the same at the rate η₀/n",
    "lazy_training": "Fig. 3: drift of the NTKs and the parameters",
    "linearization": "Fig. 4: networks against their linear models",
    "fedavg_vs_centralized": "Fig. 5: FedAvg, centralized GD and their predictions",
    "scaling_laws": "fitted width exponents, against the paper's −½",
    "width_vs_privacy": "accuracy and the gap against width, at ε = 1, at 4 and without privacy",
    "width_vs_bytes": "accuracy against traffic, with weights, top-k or outputs as the message",
}


def main() -> None:
    cli.escape_what_cannot_be_printed()
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    usage = "usage: tff-wide COMMAND [--flag=value ...]\n\n"
    usage += "".join(f"  {command:24}{purpose}\n" for command, purpose in COMMANDS.items())
    usage += "\n`tff-wide COMMAND --help` lists a command's flags."
    if name in ("--help", "-h", "help"):
        print(usage)
    elif name in COMMANDS:
        importlib.import_module(f"binaries.{name}").main(sys.argv[2:])
    else:
        sys.exit(f"error: {name!r} is not a command.\n\n{usage}")


if __name__ == "__main__":
    main()
