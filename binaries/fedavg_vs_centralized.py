"""Fig. 5: wide FedAvg against centralized GD, with the kernel's predictions and Eq. 42."""

from binaries.common import sweeping

main = sweeping.preset_binary("fedavg_vs_centralized", __doc__)

if __name__ == "__main__":
    main(None)
