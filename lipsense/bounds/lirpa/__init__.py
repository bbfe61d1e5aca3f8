"""The adapter to auto_LiRPA, which computes the IBP and CROWN bounds."""
