"""Accuracy against traffic, for narrow and wide networks under each --message."""

from binaries.common import sweeping

main = sweeping.preset_binary("width_vs_bytes", __doc__)

if __name__ == "__main__":
    main(None)
