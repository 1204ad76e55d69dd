"""Fig. 2: the non-IID gap of a narrow and a wide network, at the rate η₀/n."""

from binaries.common import sweeping

main = sweeping.preset_binary("scaled_learning_rate", __doc__)

if __name__ == "__main__":
    main(None)
