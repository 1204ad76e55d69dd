"""Running cells somewhere: in local processes, or on a Dask cluster."""
