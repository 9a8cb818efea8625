"""Remote workers, on Dask."""
