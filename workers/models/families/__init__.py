"""Each family of models, as a short file over the layers of decoder.py and experts.py."""
