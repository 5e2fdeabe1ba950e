"""Files, wherever they are kept: their names, their text, and the Hugging Face Hub."""
