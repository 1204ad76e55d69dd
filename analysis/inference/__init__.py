"""From arms to verdicts. It holds numbers, and no sentence."""
