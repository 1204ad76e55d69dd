from analysis.results.publish import published as published  # MOVED
