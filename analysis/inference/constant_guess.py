from analysis.inference.convergence import constant_score as constant_score  # MOVED
