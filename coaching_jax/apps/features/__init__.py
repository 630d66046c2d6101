"""Learning from fixed feature vectors. All but the encoder and its cache are functions over plain arrays."""
