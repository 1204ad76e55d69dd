"""From a `Source` to a model's inputs and targets, and back from its outputs."""
