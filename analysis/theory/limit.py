"""The infinitely wide network, as a linear model on features of its kernel."""

from analysis.settings import Settings


def obstacle(settings: Settings) -> str | None:
    """Why these settings cannot be trained at infinite width, whatever their own width."""
    if settings.probes:
        return "--probes measure a finite network's distance from that limit"
    return settings.obstacle_to_limit()
