"""TVM templates and their schedule spaces."""
