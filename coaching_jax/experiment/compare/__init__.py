"""`coaching compare`: methods and their variants, on paired seeds and splits."""
