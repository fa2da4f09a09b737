"""The web page, and the same views as one self-contained file."""
