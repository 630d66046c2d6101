"""`coaching launch`: runs a command on a Cloud TPU slice, and checks beforehand that its step will fit there."""
