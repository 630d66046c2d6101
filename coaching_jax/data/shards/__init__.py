"""Reads single images out of large files, local or in a bucket: TFRecords, WebDataset tars and Parquet."""
