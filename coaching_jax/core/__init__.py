"""What every method is made of: a network in training, its batches, losses and optimizer, and the feedback."""
