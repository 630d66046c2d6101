"""`coaching distill`: a small student, taught by any model on the user's images."""
