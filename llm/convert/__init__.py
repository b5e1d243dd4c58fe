"""Model files: opening any stored model, and converting to and from Hugging Face's format."""
