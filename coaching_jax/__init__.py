"""Semi-supervised image classification by Coaching."""
