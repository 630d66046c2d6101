"""`coaching export`: a model for another runtime, with its normalisation and class names inside."""
