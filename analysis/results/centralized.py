from analysis.inference.sweep_frames import centralized_table as centralized_table  # MOVED
