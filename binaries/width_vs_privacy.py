"""Accuracy and the non-IID gap against width, under differential privacy and without it."""

from binaries.common import sweeping

main = sweeping.preset_binary("width_vs_privacy", __doc__)

if __name__ == "__main__":
    main(None)
