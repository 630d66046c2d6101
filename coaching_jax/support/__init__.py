"""What knows nothing of images or of training."""
