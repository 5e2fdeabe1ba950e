"""Files on a disk, on the Hugging Face Hub or in a remote store: their names and their text."""
