"""`coaching fit`: from a few labeled images and many unlabeled ones to a classifier and a verdict."""
