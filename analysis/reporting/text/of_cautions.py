from analysis.reporting.text.sentences import MIRRORED as MIRRORED  # MOVED
