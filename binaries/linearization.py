"""Fig. 4: the global and a local model against their linearizations, narrow and wide."""

from binaries.common import sweeping

main = sweeping.preset_binary("linearization", __doc__)

if __name__ == "__main__":
    main(None)
