"""From data and a time limit to an answer: which runs to make, and in what order."""
