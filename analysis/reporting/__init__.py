"""From verdicts to words and pictures."""
