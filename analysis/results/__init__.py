"""From stored runs to numbers and advice."""
