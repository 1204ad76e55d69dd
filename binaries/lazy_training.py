"""Fig. 3: drift of the global NTK, a local NTK and the parameters, at several widths."""

from binaries.common import sweeping

main = sweeping.preset_binary("lazy_training", __doc__)

if __name__ == "__main__":
    main(None)
