"""Where workloads come from: files that list them, and models that contain them."""
