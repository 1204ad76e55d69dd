"""Narrow and wide networks on IID and non-IID digits, then the theory against training."""

from binaries.common import sweeping

main = sweeping.preset_binary("demo", __doc__)

if __name__ == "__main__":
    main(None)
