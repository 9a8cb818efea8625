"""Schedule spaces, legality and estimates. Nothing here imports TVM."""
