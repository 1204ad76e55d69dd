from analysis.results.load import Outputs as Outputs  # MOVED
