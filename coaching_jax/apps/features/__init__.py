"""Learning from fixed feature vectors. Apart from the encoders and their cache, it works on plain arrays.

Throughout, `labels` has an entry for each row of the features: the row's class, or NO_LABEL.
"""
