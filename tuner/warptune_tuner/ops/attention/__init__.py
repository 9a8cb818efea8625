"""`attention`: two products with a softmax between them, one tile of keys at a time."""
