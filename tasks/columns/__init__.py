"""From the cells of a table to inputs, labels and ids."""
