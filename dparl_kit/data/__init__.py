"""From a folder or a manifest to a table of images, to stages, to batches."""
