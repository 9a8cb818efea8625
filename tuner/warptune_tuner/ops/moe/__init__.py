"""`moe`: a sort, two grouped products and a sum."""
