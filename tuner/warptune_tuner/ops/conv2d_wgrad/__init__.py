"""`conv2d_wgrad`: a product over all pixels, in slices that a second launch adds up."""
