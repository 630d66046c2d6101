"""Using a trained model: its file, its predictions, and their scores."""
