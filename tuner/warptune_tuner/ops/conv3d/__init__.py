"""`conv3d`, which shares its parts with `conv2d`: they take any number of axes."""
