"""Fig. 1: the non-IID gap against width. --model picks one of the paper's three families."""

from binaries.common import sweeping

main = sweeping.preset_binary("width_vs_heterogeneity", __doc__)

if __name__ == "__main__":
    main(None)
