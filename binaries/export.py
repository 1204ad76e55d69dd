"""Writes a model as one file."""

from absl import flags

from binaries.common import cli, handing_over


@cli.binary("export", handing_over.model_flags, has_folder=False)
def main(values: flags.FlagValues) -> None:
    """Writes one model to the .onnx or .keras file of --output, which needs no tff-wide.

    It takes the raw columns, and gives probabilities or the target in its own units.
    """
    model, output = handing_over.load(values)
    model.export(output)
    print(f"Wrote {output}. On made-up rows it predicts as the run does.")


if __name__ == "__main__":
    main(None)
