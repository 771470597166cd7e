"""Reading and writing Hugging Face folders, plain and MoBE."""
