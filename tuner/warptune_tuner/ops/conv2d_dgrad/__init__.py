"""`conv2d_dgrad`: a convolution of `dy` by the mirrored filter, in phases if there is a stride."""
