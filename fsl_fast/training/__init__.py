"""`train` and `import-weights`: from a source's images to a checkpoint."""
