"""Opens data sets, splits them, and serves batches as a pure function of the seed and the step.

1. A reader in `formats/` gives the named parts of a data set. Each part is a `Collection` of images and labels.
2. `roles.py` decides which parts are learned from, pooled, validated on and scored.
3. `separation.py` leaves the test and validation images out of the others.
4. `opening.py` makes the trainer's `Source` of the result, and `listing.py` makes the table of `fit` and its kin.
"""
