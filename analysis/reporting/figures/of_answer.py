from analysis.reporting.figures.gallery import draw as draw  # MOVED
