"""One run: training it, loading its model, and what its kernel predicts."""
