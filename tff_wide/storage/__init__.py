"""The run folder and its states. Nothing here imports TensorFlow."""
