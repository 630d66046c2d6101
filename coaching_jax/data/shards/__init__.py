"""Images packed into large files: TFRecords and WebDataset tars, local or in a bucket."""
