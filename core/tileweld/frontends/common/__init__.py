"""What the front ends share, and all that the model layer knows of them."""
