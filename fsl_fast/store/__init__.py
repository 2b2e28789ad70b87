"""What is kept on disk: checkpoints, results, and the files and folders that hold them."""
