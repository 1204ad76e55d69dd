"""Width exponents of the quantities in Theorems 1 and 2, with intervals and an IID control."""

from binaries.common import sweeping

main = sweeping.preset_binary("scaling_laws", __doc__)

if __name__ == "__main__":
    main(None)
